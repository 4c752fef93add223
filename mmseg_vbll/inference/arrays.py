"""Bring a block of a prediction from the device to NumPy, in the form that a run's writer takes."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.models.blocks import TensorBlock, Tensors, class_logits
from mmseg_vbll.runs.block import Block


def _to_numpy(tensors: Tensors) -> dict[str, np.ndarray]:
    """From CUDA, all the copies are queued, and the host waits once."""
    first = next(iter(tensors.values()))
    if not first.is_cuda:
        return {name: values.cpu().numpy() for name, values in tensors.items()}
    queued = {name: values.to("cpu", non_blocking=True) for name, values in tensors.items()}
    torch.cuda.synchronize(first.device)
    # They arrive in page-locked memory, which is too scarce for arrays that a caller may keep.
    return {name: values.numpy().copy() for name, values in queued.items()}


def _probabilities(logits: Tensor) -> Tensor:
    return class_logits(logits).float().softmax(0)


def _against_mask(block: TensorBlock, mask: Tensor) -> Tensors:
    """`truth`, in which void is K, and `suspect`: the log odds of the prediction over the mask."""
    logits, labels = class_logits(block.tensors["logits"]), block.tensors["labels"].long()
    truth = mask.to(labels.device)
    labelled = (truth >= 0) & (truth < len(logits))
    odds = logits.gather(0, labels) - logits.gather(0, truth.where(labelled, labels).long())
    return dict(truth=truth.int().where(labelled, len(logits))[0], suspect=odds[0].float())


def to_block(
    block: TensorBlock,
    source: object,
    valid: np.ndarray | None = None,
    probs: bool = False,
    mask: Tensor | None = None,
) -> Block:
    """Copy the block to the host, and check that its maps are finite.

    Args:
        block: it must have its logits for `probs` or a `mask`.
        source: names the image in messages.
        valid: which of its pixels hold data.
        probs: add the K×h×w `probs` to the maps and `labels`.
        mask: 1×h×w, to add `truth` and `suspect`.
    """
    tensors = {name: values[0].float() for name, values in block.maps.items()}
    if not tensors.keys() & {"total", "epistemic_std"}:
        raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
    if "labels" in block.tensors:
        tensors["labels"] = block.tensors["labels"][0]
        if mask is not None and mask.shape == block.tensors["labels"].shape:
            tensors |= _against_mask(block, mask)
    if block.sampled_logits is not None:
        tensors["sampled probs"] = _probabilities(block.sampled_logits)
    arrays = _to_numpy(tensors)
    for name in block.maps:
        if not np.isfinite(arrays[name].sum(dtype=np.float64)):
            raise DataError(f"The `{name}` map of {source} is not finite. Check the training log for a NaN loss.")
    if probs and "labels" in arrays:
        # Apart from the rest, since they may take gigabytes.
        arrays["probs"] = _probabilities(block.tensors["logits"]).cpu().numpy()
    sampled_probs = arrays.pop("sampled probs", None)
    return Block(arrays, block.rows.start, block.columns.start, valid, sampled_probs, block.sampled_at)


def to_arrays(
    block: TensorBlock, source: object, probs: bool = False, mask: Tensor | None = None
) -> Mapping[str, np.ndarray]:
    """The `arrays` of `to_block`."""
    return to_block(replace(block, sampled_logits=None), source, None, probs, mask).arrays
