"""Train the small MLP of VBLLDetailHead, with a plain linear last layer, on sampled pixels."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mmseg_vbll.fitting.last_layer import plain_logits
from mmseg_vbll.fitting.pixel_sample import PixelSample
from mmseg_vbll.models.heads.detail import VBLLDetailHead

_BATCH, _LEARNING_RATE = 512, 9e-3
_STEPS_PER_IMAGE, _LEAST_STEPS, _MOST_STEPS = 20, 400, 1500
# Rows of a batch share this many dropout masks, since drawing one for each would take most of a step.
_MASKS = 32


@dataclass(frozen=True)
class Regularisation:
    token_dropout: float
    weight_decay: float


def _features(head: VBLLDetailHead, rows: Tensor) -> Tensor:
    filters, tokens = rows.split(head.in_channels, dim=1)
    return head.decoder(filters, head.decoder.from_tokens(tokens))


@torch.no_grad()
def decoded(head: VBLLDetailHead, sample: PixelSample) -> PixelSample:
    """The same pixels with their φ."""
    features = torch.cat([_features(head, rows) for rows in sample.features.split(2**13)])
    return PixelSample(features, sample.labels, sample.weights)


def train_decoder(
    head: VBLLDetailHead, sample: PixelSample, rows: Tensor, images: int, regularisation: Regularisation
) -> None:
    """Train `decoder` and `conv_seg` from new random values, on those `rows` of the sample."""
    layers = [head.decoder.from_filters, head.decoder.from_tokens, head.decoder.hidden, head.conv_seg]
    for layer in layers:
        layer.reset_parameters()
    filters, tokens = head.in_channels
    typical = sample[rows[:: len(rows) // 2**14 + 1]].features
    mean, scale = typical.mean(0), 1 / (typical.std(0, correction=0) + 1e-3)
    # Otherwise the many tokens would drown the few filters.
    scale[filters:] *= 4 / math.sqrt(tokens)
    drop = torch.cat([mean.new_zeros(filters), mean.new_full((tokens,), regularisation.token_dropout)])

    steps = min(max(_STEPS_PER_IMAGE * images, _LEAST_STEPS), _MOST_STEPS)
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=regularisation.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        batch = sample[rows[torch.randint(len(rows), (_BATCH,), device=rows.device)]]
        kept = (torch.rand(_MASKS, len(drop), device=drop.device) >= drop) * (scale / (1 - drop))
        inputs = batch.features.sub_(mean).view(-1, *kept.shape).mul_(kept).flatten(0, 1)
        losses = cross_entropy(plain_logits(head, _features(head, inputs)), batch.labels, reduction="none")
        optimizer.zero_grad()
        (losses * batch.weights).mean().backward()
        optimizer.step()
        schedule.step()

    # The standardisation joins the first layers.
    first = (head.decoder.from_filters, head.decoder.from_tokens)
    with torch.no_grad():
        for layer, own_mean, own_scale in zip(
            first, *(v.split(head.in_channels) for v in (mean, scale)), strict=True
        ):
            layer.weight *= own_scale
            layer.bias -= layer.weight @ own_mean
