"""Linear layers in 8-bit integers, which take half the time on an x86 CPU.

The kernel is oneDNN's, as torch.compile and torchao call it. torch's quantised tensors are deprecated.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

# Without VNNI, two products are summed in 16 bits. Weights of 7 bits cannot overflow that.
_MOST_WEIGHT, _MOST_INPUT, _INPUT_ZERO = 63, 127, 128

# For each layer: its weights' version, those weights packed, and their scales.
_packed: WeakKeyDictionary[nn.Linear, tuple[tuple[int, int], Tensor, Tensor]] = WeakKeyDictionary()


def has_int8(inputs: Tensor) -> bool:
    """Whether `int8_linear` can run on these inputs, and is the faster way."""
    return (
        not torch.compiler.is_compiling()
        and inputs.is_cpu
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def version_of(weights: Tensor) -> tuple[int, int]:
    """Changes when the weights are moved, loaded or trained."""
    return weights.data_ptr(), 0 if weights.is_inference() else weights._version


def _row_scales(rows: Tensor, most: int) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp(min=1e-12) / most


def int8_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """`layer(inputs)`, with no gradients. Each row has its own scale, since a few tokens are far larger."""
    stamp = version_of(layer.weight)
    if layer not in _packed or _packed[layer][0] != stamp:
        scales = _row_scales(layer.weight, _MOST_WEIGHT)
        integers = (layer.weight / scales).round().to(torch.int8)
        _packed[layer] = stamp, torch.ops.onednn.qlinear_prepack(integers, None), scales[:, 0]
    _, weights, weight_scales = _packed[layer]
    scales = _row_scales(inputs, _MOST_INPUT)
    # torch converts floats to bytes far faster by way of int32.
    integers = (inputs * scales.reciprocal()).add_(_INPUT_ZERO + 0.5).int().byte()
    zeros = torch.zeros_like(weight_scales, dtype=torch.long)
    products = torch.ops.onednn.qlinear_pointwise(
        integers, 1.0, _INPUT_ZERO, weights, weight_scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(layer.bias, products, scales, out=products)
