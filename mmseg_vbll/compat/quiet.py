"""Hide the warnings that mmseg and mmengine give in every run about their own code and defaults."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Patterns for the start of each message.
_WARNINGS = (
    # mmseg calls its own deprecated builders.
    "``build_(loss|head|backbone|neck)`` would be deprecated",
    # These three are about the settings of every stock config.
    "Default ``avg_non_ignore`` is False",
    "The draw is False",
    "For binary segmentation, we suggest",
    # SegTTAModel hands PixelData labels without their first dimension.
    "The shape of value will convert",
    # With several processes: mmengine's own settings, and a 1×1 kernel's strides, which differ in name only.
    "Setting (MKL|OMP)_NUM_THREADS environment variable",
    "`broadcast_buffers` is deprecated",
    "Grad strides do not match bucket view strides",
)
_LOG_LINES = (
    # mmengine's CheckpointHook uses these itself.
    '"FileClient" will be deprecated',
    '"HardDiskBackend" is the alias',
    # mmseg's metrics have none, so that their keys are plain names such as mIoU.
    "The prefix is not set in metric class",
)


@contextmanager
def hide_routine_warnings() -> Iterator[None]:
    """Hide them inside the block. Only the command line uses this: the Python API leaves warnings alone."""
    make_record, raised = logging.getLogRecordFactory(), logging.raiseExceptions

    # Each Runner makes a logger outside the logging tree, so no single filter could reach them all.
    def demote(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if isinstance(record.msg, str) and record.msg.startswith(_LOG_LINES):
            record.levelno, record.levelname = logging.DEBUG, "DEBUG"
        return record

    with warnings.catch_warnings():
        for message in _WARNINGS:
            # Appended, so that `python -W` takes precedence.
            warnings.filterwarnings("ignore", message, Warning, r"mm(seg|engine)\.|torch\.autograd\.", append=True)
        logging.setLogRecordFactory(demote)
        # On a full disk, each line that the log file cannot take would print a traceback.
        logging.raiseExceptions = False
        try:
            yield
        finally:
            logging.setLogRecordFactory(make_record)
            logging.raiseExceptions = raised
