"""Optional packages. A missing one is named with the command that installs it."""

import importlib.util
from typing import Any, NoReturn

from mmseg_vbll.errors import InstallError


def require(purpose: str, *packages: str) -> None:
    """Raise InstallError for missing packages. It names them, as our extra would reinstall mmcv-lite."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise InstallError(
            f"{purpose} needs {' and '.join(missing)}, which this environment lacks. "
            f"Run: pip install {' '.join(missing)}"
        )


class _AbsentTimm:
    def create_model(self, model_name: str, **settings: Any) -> NoReturn:
        require(f"The backbone {model_name}", "timm", "torchvision")
        raise InstallError("timm is installed, but cannot be imported. To see why, run: python -c 'import timm'")


def explain_absent_timm() -> None:
    """Make mmseg's TIMMBackbone say what to install when timm is missing."""
    module: Any = importlib.import_module("mmseg.models.backbones.timm_backbone")
    if module.timm is None:
        module.timm = _AbsentTimm()
