"""mmengine's checkpoints hold log history, which `torch.load(weights_only=True)` rejects by default."""

import pickle
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

_STATISTICS = ("min", "max", "current", "mean")


def _history_statistic(owner: Any, name: str) -> Any:
    # Pickle stores HistoryBuffer.mean as a getattr call. The real getattr would let a file reach any code.
    if owner is not HistoryBuffer or name not in _STATISTICS:
        raise pickle.UnpicklingError(f"The checkpoint asks for {owner!r}.{name}, which is not plain data.")
    return getattr(owner, name)


def allow_log_history() -> None:
    """Let the safe loader read HistoryBuffer and numeric NumPy values, and nothing more."""
    rebuilders = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    allowed += [(_history_statistic, f"{module}.getattr") for module in ("builtins", "__builtin__")]
    # NumPy 1 wrote these under `core`, NumPy 2 under `_core`.
    allowed += [
        (function, f"numpy.{core}.multiarray.{name}")
        for name, function in rebuilders.items()
        for core in ("core", "_core")
    ]
    torch.serialization.add_safe_globals(allowed)
