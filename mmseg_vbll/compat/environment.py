"""Diagnose broken installs. mmcv's builds and the fork share import names, so pip lets them collide."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from mmseg_vbll.errors import InstallError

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
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _clash() -> str | None:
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
    clash = _clash()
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
