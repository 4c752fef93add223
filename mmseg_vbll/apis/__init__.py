"""Whole jobs. Each command of `mmseg-vbll` is a call of one of these, and is imported when it is asked for."""

import importlib
from typing import TYPE_CHECKING, Any

from mmseg_vbll.startup import register

if TYPE_CHECKING:
    from mmseg_vbll.apis.checking import CheckResult, check
    from mmseg_vbll.apis.conversion.command import ConvertResult, convert
    from mmseg_vbll.apis.deciding import DecideResult, decide
    from mmseg_vbll.apis.demonstration import DemoResult, demo
    from mmseg_vbll.apis.exporting.command import ExportResult, export
    from mmseg_vbll.apis.fitting import FitResult, fit
    from mmseg_vbll.apis.initialisation.command import InitResult, init
    from mmseg_vbll.apis.picking import PickResult, pick
    from mmseg_vbll.apis.prediction.command import PredictResult, predict
    from mmseg_vbll.apis.stock_scripts import test, train
    from mmseg_vbll.apis.teaching.command import TeachResult, teach
    from mmseg_vbll.inference.inferencer import Inferencer

_WITHOUT_TORCH = {"apis.deciding": ("DecideResult", "decide"), "apis.picking": ("PickResult", "pick")}
_MODULES = {
    **_WITHOUT_TORCH,
    "apis.checking": ("CheckResult", "check"),
    "apis.conversion.command": ("ConvertResult", "convert"),
    "apis.demonstration": ("DemoResult", "demo"),
    "apis.exporting.command": ("ExportResult", "export"),
    "apis.fitting": ("FitResult", "fit"),
    "apis.initialisation.command": ("InitResult", "init"),
    "apis.prediction.command": ("PredictResult", "predict"),
    "apis.stock_scripts": ("test", "train"),
    "apis.teaching.command": ("TeachResult", "teach"),
    "inference.inferencer": ("Inferencer",),
}

__all__ = [
    "CheckResult",
    "ConvertResult",
    "DecideResult",
    "DemoResult",
    "ExportResult",
    "FitResult",
    "Inferencer",
    "InitResult",
    "PickResult",
    "PredictResult",
    "TeachResult",
    "check",
    "convert",
    "decide",
    "demo",
    "export",
    "fit",
    "init",
    "pick",
    "predict",
    "teach",
    "test",
    "train",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            if module not in _WITHOUT_TORCH:
                register()
            return getattr(importlib.import_module(f"mmseg_vbll.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
