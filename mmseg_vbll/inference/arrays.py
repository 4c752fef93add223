"""Bring a block of a prediction from the device to NumPy, in the form that a run's writer takes."""

import numpy as np
from torch import Tensor

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.models.blocks import TensorBlock, class_logits
from mmseg_vbll.runs.block import Block


def _probabilities(logits: Tensor) -> np.ndarray:
    return class_logits(logits).float().softmax(0).cpu().numpy()


def _truth_arrays(block: TensorBlock, mask: Tensor) -> dict[str, np.ndarray]:
    """`truth`, in which void is K, and `suspect`: the log odds of the prediction over the mask."""
    logits, labels = class_logits(block.tensors["logits"]), block.tensors["labels"].long()
    truth = mask.to(labels.device)
    labelled = (truth >= 0) & (truth < len(logits))
    odds = logits.gather(0, labels) - logits.gather(0, truth.where(labelled, labels).long())
    return dict(
        truth=truth.int().where(labelled, len(logits))[0].cpu().numpy(), suspect=odds[0].float().cpu().numpy()
    )


def to_arrays(
    block: TensorBlock, source: object, probs: bool = False, mask: Tensor | None = None
) -> dict[str, np.ndarray]:
    """The h×w maps and `labels`; the K×h×w `probs` on request; and with a 1×h×w `mask`, `truth` and `suspect`.

    The last three need the block's logits. `source` names the image in messages.
    """
    arrays = {name: values[0].float().cpu().numpy() for name, values in block.maps.items()}
    if not arrays.keys() & {"total", "epistemic_std"}:
        raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
    for name, values in arrays.items():
        if not np.isfinite(values.sum(dtype=np.float64)):
            raise DataError(f"The `{name}` map of {source} is not finite. Check the training log for a NaN loss.")
    if "labels" not in block.tensors:
        return arrays
    arrays["labels"] = block.tensors["labels"][0].cpu().numpy()
    if probs:
        arrays["probs"] = _probabilities(block.tensors["logits"])
    if mask is not None and mask.shape == block.tensors["labels"].shape:
        arrays |= _truth_arrays(block, mask)
    return arrays


def to_block(
    block: TensorBlock, source: object, valid: np.ndarray | None, probs: bool = False, mask: Tensor | None = None
) -> Block:
    """`valid` says which of its pixels hold data. The other arguments are those of `to_arrays`."""
    return Block(
        arrays=to_arrays(block, source, probs, mask),
        top=block.rows.start,
        left=block.columns.start,
        valid=valid,
        sampled_probs=None if block.sampled_logits is None else _probabilities(block.sampled_logits),
        sampled_at=block.sampled_at,
    )
