"""Measure the tensors that a call makes, which is exact where a process's memory is noisy."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class _Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else [result]:
            if isinstance(value, torch.Tensor):
                self.largest = max(self.largest, value.untyped_storage().nbytes() // value.element_size())
        return result


def largest_tensor(function, *args, **kwargs):
    """The number of elements in the largest tensor, backward passes included."""
    with _Sizes() as sizes:
        function(*args, **kwargs)
    return sizes.largest


def saved_for_backward(function):
    """The number of distinct elements that autograd keeps from a forward pass."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // tensor.element_size()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        result = function()
    assert result.requires_grad
    return sum(storages.values())
