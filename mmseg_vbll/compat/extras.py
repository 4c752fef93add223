"""Say how to get what an environment lacks: an optional package, or a backbone's pretrained weights."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmseg_vbll.errors import CheckpointError, InstallError, VBLLError


def require(purpose: str, *packages: str) -> None:
    """Raise InstallError for missing packages. It names them, as our extra would reinstall mmcv-lite."""
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise InstallError(
            f"{purpose} needs {' and '.join(missing)}, which this environment lacks. "
            f"Run: pip install {' '.join(missing)}"
        )


_NETWORK_PACKAGES = {
    "huggingface_hub",
    "httpx",
    "httpcore",
    "requests",
    "urllib",
    "urllib3",
    "http",
    "socket",
    "ssl",
}


def _is_from_network(error: BaseException | None) -> bool:
    if error is None or isinstance(error, VBLLError):
        return False
    package = type(error).__module__.partition(".")[0]
    is_network_error = isinstance(error, ConnectionError | TimeoutError) or package in _NETWORK_PACKAGES
    return is_network_error or _is_from_network(error.__cause__)


@contextmanager
def explaining_downloads(backbone: Mapping[str, Any]) -> Iterator[None]:
    """Raise CheckpointError for a network error inside the block. `backbone` is the backbone's settings."""
    try:
        yield
    except Exception as error:
        if not _is_from_network(error):
            raise
        if "model_name" in backbone:
            source, setting = f"timm's {backbone['model_name']}", "pretrained_cfg_overlay.file"
        else:
            source, setting = (backbone.get("init_cfg") or {}).get("checkpoint", "its URL"), "init_cfg.checkpoint"
        raise CheckpointError(
            f"The backbone's weights could not be downloaded from {source} ({error}). Fetch the file elsewhere, "
            "and give it to `init` with --weights FILE, or to `train` with "
            f"--cfg-options model.backbone.{setting}=FILE. Or choose another --backbone; `none` needs no download."
        ) from error
