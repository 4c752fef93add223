"""Fit the decoder, last layer and scorers above a frozen backbone, with settings chosen by cross-validation."""

import copy
import itertools
import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.last_layer import fit_last_layer, mean_logits, set_mean
from mmseg_vbll.fitting.model_selection import Fold, GridSearch, Selection, held_out_logits, score_held_out
from mmseg_vbll.fitting.sampling import NOVELTY_PIXELS, PackedImages, PixelSample, Window, sample_pixels
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import PatchDistanceScorer, UncertaintyEncoderDecoder, VBLLDetailHead


@dataclass(frozen=True)
class Regularisation:
    token_dropout: float
    weight_decay: float


# The sample: images, pixels of one image, and the values kept for pixels (400 MiB) and for patches (100 MiB).
MAX_IMAGES, _MAX_IMAGE_PIXELS, _PIXEL_VALUES, _PATCH_VALUES = 512, 4096, 100 * 2**20, 25 * 2**20
_TOO_FEW = "A frozen network needs at least two labelled training images besides the held-out ones. Label more."

# The decoder's training.
_BATCH, _LEARNING_RATE = 512, 9e-3
_STEPS_PER_IMAGE, _MIN_STEPS, _MAX_STEPS = 20, 400, 1500
# The rows of a batch share this many dropout masks, since drawing one for each would take most of a step.
_DROPOUT_MASKS = 32

# Cross-validation. A fold's last layer is fitted and scored on at most `_FOLD_PIXELS` pixels each.
_FOLDS, _FOLD_PIXELS = 4, 2**15
_REGULARISATIONS = (Regularisation(0.2, 0.03), Regularisation(0.5, 0.3), Regularisation(0.7, 1.5))
#: For refits on halves of the images, which get no cross-validation.
REFIT_REGULARISATION = _REGULARISATIONS[1]
_TEMPERATURES = (0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4)
# NLLs within this share of each other are a tie. The stronger prior wins it, being safer under distribution shift.
_NLL_TOLERANCE = 0.02
# A last layer with so few features needs fewer steps than a stock head's.
_SCHEDULE = dict(steps=150, batch_size=1024)


def _choose_patches(shares: Tensor, count: int) -> Tensor:
    """Return the indices of at most `count` labelled patches, balanced over the classes."""
    labelled = shares.any(1).nonzero()[:, 0]
    if len(labelled) <= count:
        return labelled
    labels = shares[labelled].argmax(1)
    return labelled[torch.multinomial(1 / torch.bincount(labels)[labels], count)]


def _pixels_per_image(network: UncertaintyEncoderDecoder, images: int) -> int:
    return min(_MAX_IMAGE_PIXELS, _PIXEL_VALUES // sum(network.decode_head.in_channels) // images)


def sample_inputs(model: UncertaintyEncoderDecoder, train: LabelledImages) -> PixelSample:
    """Return the training pixels of `fit_frozen_network`, for a model that is fitted already."""

    def read(window: Window) -> Tensor:
        return torch.cat(list(map(window.at_points, window.run_backbone())), dim=1)

    with progress_bar(train.subset(MAX_IMAGES), "Reading train", unit="image") as images:
        return sample_pixels(model, images, _pixels_per_image(model, len(images)), read).normalised()


def _sample(
    model: UncertaintyEncoderDecoder, network: UncertaintyEncoderDecoder, images: PackedImages
) -> tuple[PixelSample, Tensor, Tensor]:
    """Return pixels with their filter responses and tokens, and Q patches' Q×C tokens and Q×K class shares."""
    patch_tokens, patch_shares = [], []

    def read(window: Window) -> Tensor:
        filters, tokens = window.run_backbone()
        shares = window.class_shares(tokens.shape[2:])
        budget = _PATCH_VALUES // tokens.shape[1] // (len(images) * window.windows_in_image)
        chosen = _choose_patches(shares, max(1, budget))
        patch_tokens.append(tokens[0].flatten(1).T[chosen])
        patch_shares.append(shares[chosen].to(tokens))
        return torch.cat([window.at_points(filters), window.at_points(tokens)], dim=1)

    per_image = _pixels_per_image(network, len(images))
    pixels = sample_pixels(model, images, per_image, read, [network])
    return pixels.normalised(), torch.cat(patch_tokens), torch.cat(patch_shares)


def _thinned(rows: Tensor, limit: int) -> Tensor:
    """Return at most `limit` evenly spaced rows."""
    return rows[:: len(rows) // limit + 1]


def decode(head: VBLLDetailHead, inputs: Tensor) -> Tensor:
    """Return φ, from rows of filter responses and tokens."""
    filters, tokens = inputs.split(head.in_channels, dim=1)
    return head.decoder(filters, head.decoder.from_tokens(tokens))


@torch.no_grad()
def _decoded(head: VBLLDetailHead, sample: PixelSample) -> PixelSample:
    """Return the same pixels with φ as their features."""
    return replace(sample, features=torch.cat([decode(head, chunk) for chunk in sample.features.split(2**13)]))


def train_decoder(
    head: VBLLDetailHead, sample: PixelSample, rows: Tensor, image_count: int, regularisation: Regularisation
) -> None:
    """Train `decoder` and a plain `conv_seg` from new random values, on those `rows` of the sample."""
    input_layers = [head.decoder.from_filters, head.decoder.from_tokens]
    layers = [*input_layers, head.decoder.hidden, head.conv_seg]
    for layer in layers:
        layer.reset_parameters()
    filters, tokens = head.in_channels
    typical = sample[_thinned(rows, 2**14)].features
    mean, scale = typical.mean(0), 1 / (typical.std(0, correction=0) + 1e-3)
    # Otherwise the many token channels would drown the few filters.
    scale[filters:] *= 4 / math.sqrt(tokens)
    dropout = torch.cat([mean.new_zeros(filters), mean.new_full((tokens,), regularisation.token_dropout)])

    steps = min(max(_STEPS_PER_IMAGE * image_count, _MIN_STEPS), _MAX_STEPS)
    parameters = [parameter for layer in layers for parameter in layer.parameters()]
    optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, weight_decay=regularisation.weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for _ in range(steps):
        batch = sample[rows[torch.randint(len(rows), (_BATCH,), device=rows.device)]]
        kept = torch.rand(_DROPOUT_MASKS, len(dropout), device=dropout.device) >= dropout
        inputs = batch.features.sub_(mean).view(-1, *kept.shape).mul_(kept * (scale / (1 - dropout))).flatten(0, 1)
        losses = cross_entropy(mean_logits(head, decode(head, inputs)), batch.labels, reduction="none")
        optimizer.zero_grad()
        (losses * batch.weights).mean().backward()
        optimizer.step()
        schedule.step()

    # Fold the standardisation into the input layers.
    with torch.no_grad():
        for layer, channels in zip(input_layers, (slice(filters), slice(filters, None)), strict=True):
            layer.weight *= scale[channels]
            layer.bias.sub_(layer.weight @ mean[channels])


def _train_folds(
    head: VBLLDetailHead, sample: PixelSample, image_count: int, regularisation: Regularisation
) -> list[Fold]:
    """Train a copy of the head for each fold. Folds are consecutive images, as neighbours may be near copies."""
    images, folds = sample.images.unique(), []
    count = min(_FOLDS, len(images))
    for start, end in itertools.pairwise(index * len(images) // count for index in range(count + 1)):
        fold_head = copy.deepcopy(head)
        train_rows = sample.rows_from(torch.cat([images[:start], images[end:]]))
        train_decoder(fold_head, sample, train_rows, image_count, regularisation)
        train = _decoded(fold_head, sample[_thinned(train_rows, _FOLD_PIXELS)])
        held_out = _decoded(fold_head, sample[_thinned(sample.rows_from(images[start:end]), _FOLD_PIXELS)])
        folds.append(Fold(fold_head, train, held_out, image_count * len(train_rows) / len(sample)))
    return folds


def _calibrated_nll(folds: list[Fold]) -> float:
    """Return the held-out NLL at the best temperature, since the last layer's prior corrects overconfidence."""
    logits = held_out_logits(folds)
    return min(score_held_out(folds, (logits / temperature).log_softmax(1)).nll for temperature in _TEMPERATURES)


def fit_frozen_network(
    model: UncertaintyEncoderDecoder, network: UncertaintyEncoderDecoder, train: LabelledImages
) -> tuple[Selection, PixelSample]:
    """Fit `network` in place. It is `model` or its second opinion. Also returns the training pixels."""
    head = network.decode_head
    if len(train) < 2:
        raise DataError(_TOO_FEW)
    with progress_bar(train.subset(MAX_IMAGES), "Reading train", unit="image") as images:
        sample, patch_tokens, patch_shares = _sample(model, network, images)
    if len(sample.images.unique()) < 2 or not len(patch_tokens):
        raise DataError(_TOO_FEW)

    candidates = progress_bar(_REGULARISATIONS, "Cross-validating", unit="setting")
    trials = ((_train_folds(head, sample, train.total, candidate), candidate) for candidate in candidates)
    folds, regularisation = min(trials, key=lambda trial: _calibrated_nll(trial[0]))
    selection = GridSearch(folds, network.estimator, schedule=_SCHEDULE).select_best(_NLL_TOLERANCE)

    all_rows = torch.arange(len(sample), device=sample.labels.device)
    train_decoder(head, sample, all_rows, train.total, regularisation)
    decoded, plain_layer = _decoded(head, sample), copy.deepcopy(head.conv_seg)
    fit_last_layer(head, decoded, train.total * selection.effective_pixels, selection.scale_only, **_SCHEDULE)
    if selection.fallback_scale is not None:
        set_mean(head, plain_layer, selection.fallback_scale)

    # A model with a second opinion keeps the `novelty` of its trained network.
    if network is model:
        rows = _thinned(all_rows, NOVELTY_PIXELS)
        head.fit_novelty(torch.cat([decoded.features[rows], sample.features[rows]], dim=1), sample.weights[rows])
    for scorer in network.scorers.values():
        if isinstance(scorer, PatchDistanceScorer):
            scorer.fit(patch_tokens, patch_shares)
    return selection, sample
