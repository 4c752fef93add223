"""Import mmseg, with the workarounds that last for the whole process. docs/install.md lists them for users."""

import importlib
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType
from typing import Any, NoReturn

from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import ConfigError, InstallError

_OPS_NEEDED_AT_IMPORT = ("point_sample", "sigmoid_focal_loss")
_MMSEG_PACKAGES = ("utils", "models", "datasets", "engine", "evaluation", "visualization", "apis")
# Distributions that share an import name. The last is our dependency; any other is the user's choice.
_SAME_IMPORT_NAME = (
    ("onedl-mmcv", "mmcv", "mmcv-full", "mmcv-lite"),
    ("onedl-mmengine", "mmengine"),
    ("onedl-mmsegmentation", "mmsegmentation"),
)
_TO_LITE = "pip uninstall -y {mmcv} && pip install 'mmcv-lite>=2.1,<2.2'"
# Fragments of an error message, and its cause and fix.
_FAILURES = {
    ("libGL.so", "libgthread", "libglib", "libxcb"): (
        "OpenCV needs system libraries that slim containers lack. Run: apt-get install libgl1 libglib2.0-0"
    ),
    ("is used but incompatible. Please install mmcv",): (
        f"mmsegmentation 1.2.2 takes no mmcv from 2.2 on, or before 2.0. Run: {_TO_LITE}"
    ),
    ("mmcv/_ext", "importing _ext", "miss in module _ext"): (
        f"mmcv was compiled for another torch or another version of itself. Build it again, or run: {_TO_LITE}"
    ),
    ("torchvision::",): (
        "torchvision was built for another torch. Run: pip install --force-reinstall torch torchvision"
    ),
}


def _installed(names: tuple[str, ...]) -> dict[str, str]:
    return {name: package.version for name in names for package in metadata.distributions(name=name)}


def _describe_clash() -> str | None:
    """Say which installed distributions share an import name, which pip allows, and how to repair that."""
    groups = [group for group in map(_installed, _SAME_IMPORT_NAME) if len(group) > 1]
    if not groups:
        return None
    # Uninstalling one also deletes the other's files, so remove both and reinstall one.
    names = " ".join(name for group in groups for name in group)
    kept = " ".join("==".join(next(iter(group.items()))) for group in groups)
    return (
        f"{'; '.join(' and '.join(group) for group in groups)} have overwritten each other's files. "
        f"Run: pip uninstall -y {names} && pip install {kept}\nFrom then on, install mmseg-vbll with --no-deps."
    )


@contextmanager
def explaining_broken_installs() -> Iterator[None]:
    """Explain a failed import of mmseg. If it succeeds despite colliding packages, only warn."""
    clash = _describe_clash()
    try:
        yield
    except (ImportError, AssertionError, AttributeError, RuntimeError) as error:
        advice = next((text for signs, text in _FAILURES.items() if any(s in str(error) for s in signs)), None)
        if advice is None and clash is None:
            raise
        mmcv = " ".join(_installed(_SAME_IMPORT_NAME[0])) or "mmcv"
        raise InstallError(f"mmseg cannot be imported: {clash or str(advice).format(mmcv=mmcv)}") from error
    if clash:
        warnings.warn(clash, stacklevel=1)


class _AbsentOps(ModuleType):
    """Stands in for `mmcv.ops`, which fails to import on mmcv-lite. mmseg imports two functions from it."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)
        if name not in _OPS_NEEDED_AT_IMPORT:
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


def _import_mmseg() -> None:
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


class _AbsentTimm:
    def create_model(self, model_name: str, **settings: Any) -> NoReturn:
        require(f"The backbone {model_name}", "timm", "torchvision")
        raise InstallError("timm is installed, but cannot be imported. To see why, run: python -c 'import timm'")


def explain_absent_timm() -> None:
    """Make mmseg's TIMMBackbone say what to install when timm is missing."""
    module: Any = importlib.import_module("mmseg.models.backbones.timm_backbone")
    if module.timm is None:
        module.timm = _AbsentTimm()


def import_host() -> None:
    """Import mmseg and apply every workaround. Raises InstallError, with the fix, if the install is broken."""
    with explaining_broken_installs():
        _import_mmseg()
    # This imports mmengine, which fails in a broken install.
    from mmseg_vbll.compat.safe_loading import allow_log_history

    allow_log_history()
    explain_absent_timm()
