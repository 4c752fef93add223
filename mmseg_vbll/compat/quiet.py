"""Warnings about the host's own code and defaults, which appear in every run and ask nothing of a user."""

import logging
import warnings

from mmengine.logging import MMLogger

# Each one's start, as a pattern.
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


def _keeps(logger: MMLogger, record: logging.LogRecord) -> "bool | logging.LogRecord":
    return not str(record.msg).startswith(_LOG_LINES) and logging.Logger.filter(logger, record)


def hide_routine_warnings() -> None:
    for message in _WARNINGS:
        # Last in line, so that `python -W` still decides.
        warnings.filterwarnings("ignore", message, Warning, r"mm(seg|engine)\.|torch\.autograd\.", append=True)
    # Each Runner makes a logger of its own, outside the tree in which a filter could be set for all.
    MMLogger.filter = _keeps
