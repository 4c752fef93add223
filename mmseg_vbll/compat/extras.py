"""Say how to get what an environment lacks: an optional package, or a backbone's pretrained weights."""

import importlib.util

from mmseg_vbll.errors import InstallError


def require(purpose: str, *packages: str) -> None:
    """Raise InstallError for missing packages. It names them, as our extra would reinstall mmcv-lite."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise InstallError(
            f"{purpose} needs {' and '.join(missing)}, which this environment lacks. "
            f"Run: pip install {' '.join(missing)}"
        )
