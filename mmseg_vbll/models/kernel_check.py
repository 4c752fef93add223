"""Decide whether to predict with the Triton kernels: on CUDA, once they have matched torch in this process."""

import functools
import importlib.util
from collections.abc import Callable, Hashable, Mapping

import torch
from torch import Tensor

from mmseg_vbll.log import logger

#: For each setting of the kernels that this process has tried, whether they matched torch.
verdicts: dict[Hashable, bool] = {}
# Rounding may swap two tied labels, or send a cell to the other of series and quadrature. Both are rare.
_TOLERANCE, _OUTLIERS = 1e-2, 5e-3


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def can_run_kernels(weight: Tensor) -> bool:
    """Whether the kernels exist for a model that has this weight."""
    return weight.is_cuda and weight.dtype == torch.float32 and _has_triton()


def _matches(name: str, found: Tensor, expected: Tensor) -> bool:
    if name == "labels":
        return bool((found != expected).float().mean() <= _OUTLIERS)
    if name == "logits":
        found, expected = found.exp(), expected.exp()
    error, size = (found - expected).abs(), expected.abs()
    outliers = (error > _TOLERANCE * (size + 0.1)).float().mean()
    # The mean catches a map that is small everywhere, and a NaN.
    return bool(outliers <= _OUTLIERS and error.mean() <= _TOLERANCE * size.mean() + 1e-6)


def kernels_pass(setting: Hashable, first_block: Callable[[bool], Mapping[str, Tensor]]) -> bool:
    """Whether to use the kernels. The first call for a setting compares `first_block` with and without them."""
    if setting in verdicts:
        return verdicts[setting]
    # An error here is the model's or the image's, and reaches the caller.
    expected = {name: values.float() for name, values in first_block(False).items()}
    if not all(values.isfinite().all() for values in expected.values()):
        return False
    try:
        found = first_block(True)
        wrong = [name for name in expected if not _matches(name, found[name].float(), expected[name])]
        fault = f"differ from torch in {', '.join(wrong)}" if wrong else None
    except Exception as error:  # Triton's errors share no base class. It needs a C compiler, and a recent card.
        fault = f"could not run ({type(error).__name__}: {str(error).strip()[-200:]})"
    if fault:
        logger.warning(f"The GPU kernels {fault}. Predicting without them, which is slower.")
    verdicts[setting] = fault is None
    return fault is None
