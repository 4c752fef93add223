"""Numerically stable or faster versions of basic functions, and the switch for `torch.compile`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

EXP_LIMIT = 20.0
LOG2_E = math.log2(math.e)

_Function = TypeVar("_Function", bound=Callable[..., Any])


@functools.cache
def _compile_once(function: Any) -> Any:
    return torch.compile(function)


def maybe_compile(function: _Function, enabled: bool) -> _Function:
    """Return the function through `torch.compile` if `enabled`, and otherwise as it is."""
    if not enabled:
        return function
    # Wrapping takes a millisecond, but a cached method or closure would keep its model alive.
    can_cache = inspect.isfunction(function) and function.__closure__ is None
    return (_compile_once if can_cache else _compile_once.__wrapped__)(function)


@functools.lru_cache(maxsize=64)
def _on_device(values: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


def constant(values: tuple, like: Tensor) -> Tensor:
    """Numbers as a tensor that must not be changed. A GPU keeps it, since the host would wait for each copy."""
    # An ONNX export traces CPU tensors, and its stand-ins must not be kept.
    return like.new_tensor(values) if like.is_cpu else _on_device(values, like.dtype, like.device)


def at_least_float32(tensor: Tensor) -> Tensor:
    """Half precision becomes float32; float64 stays."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def quick_exp(x: Tensor) -> Tensor:
    """exp(x). torch's own goes through MKL, which is several times slower on AMD processors."""
    return (x * LOG2_E).exp2_()


def one_minus_exp(x: Tensor) -> Tensor:
    """1 − exp(−x) for x ≥ 0, with a relative error of 2e-4. `expm1` is exact, and ten times slower."""
    return torch.clamp(1 - quick_exp(-x), torch.addcmul(x, x, x, value=-0.5), x)


def fast_argmax(values: Tensor) -> Tensor:
    """`argmax` over dimension 1. On a CPU, torch's own is twenty times slower."""
    classes = values.shape[1]
    order = torch.arange(classes, 0, -1, dtype=values.dtype, device=values.device)
    order = order.view(-1, *[1] * (values.ndim - 2))
    # Every class but the largest sinks far below 0, and a tie goes to the first.
    ranks = torch.add(order, values - values.amax(1, keepdim=True), alpha=1e30).amax(1)
    return classes - ranks.nan_to_num(classes).long()


def bounded_exp(x: Tensor) -> Tensor:
    """exp(x) up to x = 20, and its tangent from there on.

    exp(89) overflows float32. A plain clamp would stay finite too, but with no gradient to pull x back.
    """
    capped = x.clamp(max=EXP_LIMIT)
    power = quick_exp(capped)
    return torch.addcmul(power, power, x - capped)


def entropy(log_probs: Tensor) -> Tensor:
    """Entropy in nats over dimension 1, from finite log probabilities."""
    return -(quick_exp(log_probs) * log_probs).sum(1)


def normal_quantile(probability: Tensor) -> Tensor:
    """Φ⁻¹(probability). MPS has no kernel for it."""
    return torch.special.ndtri(probability.cpu() if probability.is_mps else probability).to(probability.device)


def gamma_quantile(shape: Tensor, score: Tensor) -> Tensor:
    """The quantile of Gamma(shape, 1) at probability Φ(score), for shape ≥ 1. torch has none."""
    # This needs float64, which MPS lacks. CUDA keeps the values, since the host would wait for a copy.
    like, device = shape, shape.device if shape.is_cuda else "cpu"
    shape, score = shape.to(device).double(), score.to(device).double().clamp(-12, 6)
    log_probability = torch.special.log_ndtr(score)
    cube_root_guess = shape * (1 - 1 / (9 * shape) + score / (3 * shape.sqrt())).clamp(min=0) ** 3
    log_x = torch.maximum(cube_root_guess.log(), (log_probability + torch.lgamma(shape + 1)) / shape)
    # Newton's method on the normal score of the CDF, which is nearly linear in log x.
    for _ in range(4):
        reached = torch.special.ndtri(torch.special.gammainc(shape, log_x.exp()))
        log_slope = shape * log_x - log_x.exp() - torch.lgamma(shape) + reached**2 / 2
        log_x = log_x - (reached - score) / (math.sqrt(2 * math.pi) * log_slope.exp())
    return log_x.exp().to(like.dtype).to(like.device)


@functools.cache
def hermite_rule(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Gauss–Hermite nodes and weights for a standard normal."""
    beside_diagonal = torch.arange(1, count, dtype=torch.float64).sqrt()
    nodes, vectors = torch.linalg.eigh(beside_diagonal.diag(1) + beside_diagonal.diag(-1))
    return tuple(nodes.tolist()), tuple(vectors[0].square().tolist())


def normal_quadrature(count: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The nodes and weights of `hermite_rule`, along a new first dimension of `like`."""
    nodes, weights = constant(hermite_rule(count), like).view(2, count, *[1] * like.ndim)
    return nodes, weights
