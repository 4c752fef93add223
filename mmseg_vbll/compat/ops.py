"""mmseg imports two functions from `mmcv.ops`, a package that fails to import on mmcv-lite."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from mmseg_vbll.errors import ConfigError

_NEEDED_AT_IMPORT = ("point_sample", "sigmoid_focal_loss")
_MMSEG_PACKAGES = ("utils", "models", "datasets", "engine", "evaluation", "visualization", "apis")


class _AbsentOps(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in _NEEDED_AT_IMPORT:
            # mmseg catches exactly this around its optional operators.
            raise ModuleNotFoundError("No module named 'mmcv._ext'")

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise ConfigError(
                f"This model calls mmcv.ops.{name}, which mmcv-lite lacks. Choose another head or loss, "
                "or replace mmcv-lite: pip uninstall mmcv-lite && pip install 'mmcv>=2.1,<2.2'"
            )

        return refuse


def _rebuild(constructor: Callable[..., Any], arguments: tuple) -> Any:
    return constructor(*arguments)


def _reduce_dataset(dataset: object, protocol: int) -> tuple:
    """Pickle through `_rebuild`, so that a spawned DataLoader worker imports this package before mmseg."""
    recipe = object.__reduce_ex__(dataset, protocol)
    return _rebuild, recipe[:2], *recipe[2:]


def import_mmseg() -> None:
    """Import mmseg, with a stand-in for `mmcv.ops` during the import if the extension is absent."""
    stand_in = "mmcv.ops" not in sys.modules and importlib.util.find_spec("mmcv._ext") is None
    if stand_in:
        sys.modules["mmcv.ops"] = _AbsentOps("mmcv.ops")
    try:
        with warnings.catch_warnings():
            # mmcv recommends its compiled build for an attention layer that nothing here uses.
            warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention``")
            for package in _MMSEG_PACKAGES:
                importlib.import_module(f"mmseg.{package}")
    finally:
        if stand_in:
            del sys.modules["mmcv.ops"]
    if stand_in:
        for name in ("BaseSegDataset", "BaseCDDataset", "MultiImageMixDataset"):
            getattr(sys.modules["mmseg.datasets"], name).__reduce_ex__ = _reduce_dataset
