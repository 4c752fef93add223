"""mmengine cannot parse a config that starts with a byte order mark, as Notepad and PowerShell write one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from mmengine.config import config as config_module


def _open_without_mark(file: Any, mode: str = "r", **options: Any) -> IO[Any]:
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


@contextmanager
def accepting_byte_order_marks() -> Iterator[None]:
    """Let `Config.fromfile` read files, `_base_` ones too, that start with a byte order mark, as Notepad's do.

    It has no argument for the encoding.
    """
    nested = hasattr(config_module, "open")
    config_module.open = _open_without_mark
    try:
        yield
    finally:
        if not nested:
            vars(config_module).pop("open", None)
