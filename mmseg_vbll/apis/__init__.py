"""Whole jobs. Each command of `mmseg-vbll` is a call of one of these."""

from mmseg_vbll.apis.checking import CheckResult, check
from mmseg_vbll.apis.conversion import ConvertResult, convert
from mmseg_vbll.apis.deciding import DecideResult, decide
from mmseg_vbll.apis.demonstration import DemoResult, demo
from mmseg_vbll.apis.exporting import ExportResult, export
from mmseg_vbll.apis.fitting import FitResult, fit
from mmseg_vbll.apis.inferencer import Inferencer
from mmseg_vbll.apis.initialisation import InitResult, init
from mmseg_vbll.apis.picking import PickResult, pick
from mmseg_vbll.apis.prediction import PredictResult, predict
from mmseg_vbll.apis.stock_scripts import test, train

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
    "check",
    "convert",
    "decide",
    "demo",
    "export",
    "fit",
    "init",
    "pick",
    "predict",
    "test",
    "train",
]
