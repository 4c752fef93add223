"""Let `torch.load(weights_only=True)` read the log history and scheduler state in mmengine's checkpoints."""

import pickle
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.optim.scheduler.param_scheduler import OneCycleParamScheduler

# The functions that mmengine stores in checkpoints, by their class.
_STORED_FUNCTIONS = {
    HistoryBuffer: ("min", "max", "current", "mean"),
    OneCycleParamScheduler: ("_annealing_cos", "_annealing_linear"),
}


def _restricted_getattr(owner: Any, name: str) -> Any:
    # Pickle stores HistoryBuffer.mean as a getattr call. The real getattr would let a file reach any code.
    if not isinstance(owner, type) or name not in _STORED_FUNCTIONS.get(owner, ()):
        raise pickle.UnpicklingError(f"The checkpoint asks for {owner!r}.{name}, which is not plain data.")
    return getattr(owner, name)


def allow_log_history() -> None:
    """Let the safe loader read HistoryBuffer, OneCycleLR's state and numeric NumPy values, and nothing more."""
    rebuilders = {"_reconstruct": np.zeros(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    allowed: list[Any] = [*_STORED_FUNCTIONS, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in "?bBhHiIlLqQefd"]
    allowed += [(_restricted_getattr, f"{module}.getattr") for module in ("builtins", "__builtin__")]
    # NumPy 1 wrote these under `core`, NumPy 2 under `_core`.
    allowed += [
        (function, f"numpy.{core}.multiarray.{name}")
        for name, function in rebuilders.items()
        for core in ("core", "_core")
    ]
    torch.serialization.add_safe_globals(allowed)
