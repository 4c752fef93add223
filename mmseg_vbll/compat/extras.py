"""Optional packages. A missing one is named with the command that installs it."""

import importlib.util

from mmseg_vbll.errors import InstallError


def require(purpose: str, *packages: str) -> None:
    """The command names the packages, since installing our extra would bring mmcv-lite back with it."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise InstallError(
            f"{purpose} needs {' and '.join(missing)}, which this environment lacks. "
            f"Run: pip install {' '.join(missing)}"
        )
