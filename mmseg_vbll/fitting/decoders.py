"""Train the pixel decoders of a frozen backbone, several at once.

M counts decoders, and D the inputs of a row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import VBLLDetailHead

_LEARNING_RATE = 0.012
_STEPS_PER_IMAGE, _MIN_STEPS, _MAX_STEPS = 20, 250, 1500
# A batch's noise is a slice of this many rows, since drawing it anew would take most of a step.
_NOISE_ROWS = 2**12


@dataclass(frozen=True)
class Effort:
    """Training sees the tokens along `axes_per_channel` principal axes for each channel of the decoder."""

    batch_size: int
    axes_per_channel: int


#: For decoders that are only compared, and for the one that is kept. A rough one underfits under strong decay.
ROUGH, THOROUGH = Effort(256, 2), Effort(512, 6)


@dataclass(frozen=True)
class Regularisation:
    """`token_noise` is the standard deviation of the noise that is added to each standardised token channel."""

    token_noise: float
    weight_decay: float


@dataclass(frozen=True)
class Training:
    """A head to train in place, and the indices of its rows in the sample."""

    head: VBLLDetailHead
    rows: Tensor
    regularisation: Regularisation


def decode(head: VBLLDetailHead, inputs: Tensor) -> Tensor:
    """Return φ, from rows of filter responses and tokens."""
    filters, tokens = inputs.split(head.in_channels, dim=1)
    return head.decoder(filters, head.decoder.from_tokens(tokens))


def _reduction(head: VBLLDetailHead, typical: Tensor, effort: Effort) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrix and offset that take a row to its D inputs, and what a token noise of 1 is in each."""
    filters, tokens = head.in_channels
    mean, scale = typical.mean(0), 1 / (typical.std(0, correction=0) + 1e-3)
    standardised = ((typical - mean) * scale)[:, filters:]
    # On the CPU, since MPS has no float64.
    _, axes = torch.linalg.eigh((standardised.T @ standardised).cpu().double())
    axes = axes[:, -effort.axes_per_channel * head.channels :]
    # Adam would learn a minor axis as fast as a major one, and overfit. So they are mixed again.
    axes = axes @ nn.init.orthogonal_(axes.new_empty(axes.shape[1], axes.shape[1]))
    # Otherwise the many token channels would drown the few filters.
    axes = (axes * 4 / math.sqrt(tokens)).to(typical)
    matrix = scale[:, None] * torch.block_diag(torch.eye(filters, device=axes.device), axes)
    return matrix, -mean @ matrix, torch.cat([mean.new_zeros(filters), axes.norm(dim=0)])


def _mean_weights(sample: PixelSample, classes: int) -> Tensor:
    """Return the mean weight of each class's rows, or 1 if it has none."""
    totals = sample.weights.new_zeros(classes).index_add_(0, sample.labels, sample.weights)
    return (totals / torch.bincount(sample.labels, minlength=classes)).nan_to_num(1)


def _random_layer(like: Tensor, count: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Return M×outputs×inputs weights and M×outputs×1 biases, drawn as those of nn.Linear are."""
    weight, bias = (
        like.new_empty(count, outputs, size).uniform_(-1, 1) / math.sqrt(inputs) for size in (inputs, 1)
    )
    return weight.requires_grad_(), bias.requires_grad_()


@torch.enable_grad()
def train_decoders(
    trainings: Sequence[Training], sample: PixelSample, image_count: int, effort: Effort = ROUGH
) -> None:
    """Train each head's `decoder` and a plain `conv_seg` from new random values. The heads have one shape.

    One batched problem takes a fraction of the time of M small ones. `image_count` sets the number of steps.
    """
    head, count, batch = trainings[0].head, len(trainings), effort.batch_size
    matrix, offset, noise_unit = _reduction(head, sample.features[:: len(sample) // 2**13 + 1], effort)
    inputs = torch.addmm(offset, sample.features, matrix)
    noise = noise_unit * torch.randn(_NOISE_ROWS + batch, len(offset), device=inputs.device)
    noise_scale = inputs.new_tensor([each.regularisation.token_noise for each in trainings])[:, None, None]
    decay = inputs.new_tensor([each.regularisation.weight_decay for each in trainings])[:, None, None]

    # Rare classes count for more, and so are learned in fewer steps. Adding the log to the bias undoes that.
    class_weights = _mean_weights(sample, head.num_classes).sqrt()
    weights = sample.weights / class_weights[sample.labels]

    widths = len(offset), head.channels, head.channels, head.num_classes
    first, hidden, last = (_random_layer(inputs, count, *widths[index : index + 2]) for index in range(3))
    parameters = [*first, *hidden, *last]
    optimizer = torch.optim.Adam(parameters, betas=(0.9, 0.99), fused=True)
    steps = min(max(_STEPS_PER_IMAGE * image_count, _MIN_STEPS), _MAX_STEPS)
    batches = torch.stack([each.rows[torch.randint(len(each.rows), (steps, batch))] for each in trainings], dim=1)
    for step, rows in enumerate(progress_bar(batches, "Training decoders", unit="step")):
        start = int(torch.randint(_NOISE_ROWS, ()))
        values = inputs.index_select(0, rows.flatten()).view(count, batch, -1)
        values = values.addcmul_(noise_scale, noise[start : start + batch]).mT
        for weight, bias in (first, hidden):
            values = torch.baddbmm(bias, weight, values).relu_()
        losses = cross_entropy(torch.baddbmm(last[1], last[0], values), sample.labels[rows], reduction="none")
        optimizer.zero_grad()
        (losses * weights[rows]).mean(1).sum().backward()
        # AdamW, with a linear schedule and each decoder's own decay.
        optimizer.param_groups[0]["lr"] = rate = _LEARNING_RATE * (1 - step / steps)
        for parameter in parameters:
            parameter.data.mul_(1 - rate * decay)
        optimizer.step()

    for index, each in enumerate(trainings):
        weight, bias, hidden_weight, hidden_bias, last_weight, last_bias = (p.data[index] for p in parameters)
        from_filters, from_tokens = (weight @ matrix.T).split(head.in_channels, dim=1)
        decoder, bias = each.head.decoder, bias[:, 0] + weight @ offset
        decoder.from_filters.load_state_dict(dict(weight=from_filters, bias=bias))
        decoder.from_tokens.load_state_dict(dict(weight=from_tokens, bias=torch.zeros_like(bias)))
        decoder.hidden.load_state_dict(dict(weight=hidden_weight, bias=hidden_bias[:, 0]))
        each.head.conv_seg.load_state_dict(
            dict(weight=last_weight[..., None, None], bias=last_bias[:, 0] + class_weights.log())
        )
