"""Count the operators, bytes and waits that some code would cost a CUDA device, on the meta device.

    model.to("meta")
    with counting() as work:
        model(torch.empty(1, 3, 64, 64, device="meta"))
    work.operators.total(), work.bytes.total(), work.waits.total()

An operator is a Triton kernel, or a torch call that is no view or allocation. It moves its inputs and outputs
once. A wait is a value read back, or a blocking copy to or from the host. Meta tensors have no values, so a read
gives 1 or True.
"""

import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach", "_record_function")
# These take only the shape of their first argument, or as much of it as they return.
_FIRST_UNREAD = ("new_", "copy_", "index", "gather", "grid_sampler")
_PACKAGES = {"mmseg_vbll", "mmseg", "mmengine"}


@dataclass(frozen=True)
class Work:
    """Each count, by the source file that caused it."""

    operators: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)

    def add_operator(self, moved: Any) -> None:
        caller = _caller()
        self.operators[caller] += 1
        self.bytes[caller] += sum(map(_stored_bytes, _tensors(moved)))


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _stored_bytes(tensor: Tensor) -> int:
    """A broadcast dimension counts once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.element_size() * torch.Size(sizes).numel()


def _caller() -> str:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
            return "/".join(Path(frame.f_code.co_filename).parts[-2:])
    return "other"


class _Operators(TorchDispatchMode):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        inputs = _tensors([args, {key: value for key, value in kwargs.items() if key != "out"}])
        if name == "_local_scalar_dense" and args[0].is_meta:
            self._work.waits[_caller()] += 1
            return True if args[0].dtype == torch.bool else 1
        if name == "_to_copy" and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            result = torch.ones_like(args[0], device="cpu", dtype=kwargs.get("dtype"))
        else:
            result = func(*args, **kwargs)
        on_device = {tensor.is_meta for tensor in inputs + _tensors(result)}
        is_free = func.is_view or name.startswith(_FREE)
        if name in ("_to_copy", "copy_") and len(on_device) == 2 and not (kwargs.get("non_blocking") or args[2:]):
            self._work.waits[_caller()] += 1
        elif True in on_device and not is_free:
            skips_first = name.startswith(_FIRST_UNREAD) or name.endswith("_like")
            # In-place `foreach` operators return nothing, and write to their first list.
            self._work.add_operator([inputs[skips_first:], args[0] if result is None else result])
        return result


class _AsCuda(TorchFunctionMode):
    """Makes meta tensors pass for CUDA's, and shows the dispatcher what it would otherwise miss."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func == Tensor.is_cuda.__get__:  # type: ignore[attr-defined]
            return args[0].is_meta
        if func is torch.nn.functional.scaled_dot_product_attention and args[0].is_meta:
            # Choosing the fused kernel needs a driver.
            return torch.ops.aten._scaled_dot_product_efficient_attention(*args, None, args[0].requires_grad)[0]
        if func in (Tensor.new_tensor, torch.as_tensor, torch.tensor):
            # These copy to the device below the dispatcher.
            options = (dict(dtype=args[0].dtype, device=args[0].device) if len(args) > 1 else {}) | kwargs
            if str(options.pop("device", None)) == "meta":
                return torch.as_tensor(args[-1], **options).to("meta")
        return func(*args, **kwargs)


@contextmanager
def counting() -> Iterator[Work]:
    """Count the work on meta tensors. Optimisers need `foreach=True`, which is their default only on CUDA."""
    work = Work()
    with (
        mock.patch(
            "triton.runtime.jit.JITFunction.run", lambda *args, **kwargs: work.add_operator([args, kwargs])
        ),
        # Autocast refuses the meta device.
        mock.patch("torch.autocast", lambda *args, **kwargs: nullcontext()),
        _AsCuda(),
        _Operators(work),
    ):
        yield work
