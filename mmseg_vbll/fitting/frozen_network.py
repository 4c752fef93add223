"""Fit the decoder, last layer and scorers above a frozen backbone, with settings chosen by cross-validation."""

import copy
import itertools
from dataclasses import replace

import torch
from torch import Tensor

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.decoders import THOROUGH, Regularisation, Training, decode, train_decoders
from mmseg_vbll.fitting.hidden_classes import without_hidden_classes
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.last_layer import fit_last_layer, set_mean
from mmseg_vbll.fitting.model_selection import Fold, GridSearch, Selection, held_out_logits, score_held_out
from mmseg_vbll.fitting.sampling import NOVELTY_PIXELS, PackedImages, PixelSample, Window, sample_pixels
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import PatchDistanceScorer, UncertaintyEncoderDecoder, VBLLDetailHead

# The sample: images, pixels of one image, and the values kept for pixels (400 MiB) and for patches (100 MiB).
MAX_IMAGES, _MAX_IMAGE_PIXELS, _PIXEL_VALUES, _PATCH_VALUES = 512, 4096, 100 * 2**20, 25 * 2**20
_TOO_FEW = "A frozen network needs at least two labelled training images besides the held-out ones. Label more."

# Cross-validation. A fold's last layer is fitted and scored on at most `_FOLD_PIXELS` pixels each.
_FOLDS, _FOLD_PIXELS = 4, 2**13
_REGULARISATIONS = (Regularisation(0.5, 0.03), Regularisation(1.0, 0.3), Regularisation(1.5, 1.5))
#: For refits on halves of the images, which get no cross-validation.
REFIT_REGULARISATION = _REGULARISATIONS[1]
_TEMPERATURES = (0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4)
# NLLs within these shares are a tie. The more cautious setting wins it, being safer under distribution shift.
# The first is wide, since strong regularisation costs the folds' rough decoders more than the final one.
_REGULARISATION_TOLERANCE, _SCALE_TOLERANCE = 0.05, 0.01
# A last layer with so few features needs fewer and longer steps than a stock head's.
_SCHEDULE = dict(steps=50, batch_size=512, pace=3)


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


@torch.no_grad()
def _decoded(head: VBLLDetailHead, sample: PixelSample) -> PixelSample:
    """Return the same pixels with φ as their features."""
    return replace(sample, features=torch.cat([decode(head, chunk) for chunk in sample.features.split(2**13)]))


def _cross_validate(
    head: VBLLDetailHead, sample: PixelSample, image_count: int
) -> tuple[Regularisation, list[Fold]]:
    """Return the best regularisation, and its folds. A fold is consecutive images, as neighbours may be alike."""
    images, splits = sample.images.unique(), []
    count = min(_FOLDS, len(images))
    for start, end in itertools.pairwise(index * len(images) // count for index in range(count + 1)):
        others = torch.cat([images[:start], images[end:]])
        splits.append((sample.rows_from(others), sample.rows_from(images[start:end])))
    trials = [[Training(copy.deepcopy(head), rows, each) for rows, _ in splits] for each in _REGULARISATIONS]
    train_decoders([training for trial in trials for training in trial], sample, image_count)

    def fold(training: Training, split: tuple[Tensor, Tensor]) -> Fold:
        train, held_out = (_decoded(training.head, sample[_thinned(rows, _FOLD_PIXELS)]) for rows in split)
        return Fold(training.head, train, held_out, image_count * len(training.rows) / len(sample))

    candidates = [list(map(fold, trial, splits)) for trial in trials]
    nlls = list(map(_calibrated_nll, candidates))
    limit = (1 + _REGULARISATION_TOLERANCE) * min(nlls)
    strongest = max(index for index, nll in enumerate(nlls) if nll <= limit)
    return _REGULARISATIONS[strongest], candidates[strongest]


def _calibrated_nll(folds: list[Fold]) -> float:
    """Return the held-out NLL at the best temperature, since the last layer's scale corrects overconfidence."""
    logits = held_out_logits(folds)
    return min(score_held_out(folds, (logits / temperature).log_softmax(1)).nll for temperature in _TEMPERATURES)


def fit_frozen_network(
    model: UncertaintyEncoderDecoder, network: UncertaintyEncoderDecoder, train: LabelledImages
) -> tuple[Selection, PixelSample]:
    """Fit `network` in place. It is `model` or its second opinion. Also returns the training pixels."""
    head = network.decode_head
    if len(train) < 2:
        raise DataError(_TOO_FEW)
    with progress_bar(chosen := train.subset(MAX_IMAGES), "Reading train", unit="image") as images:
        sample, patch_tokens, patch_shares = _sample(model, network, images)
    sample = without_hidden_classes(sample, chosen, head.in_channels[1])
    if len(sample.images.unique()) < 2 or not len(patch_tokens):
        raise DataError(_TOO_FEW)

    regularisation, folds = _cross_validate(head, sample, train.total)
    # Once the mean's scale and the width are set on held-out images, |D| changes almost nothing.
    selection = GridSearch(folds, network.estimator, schedule=_SCHEDULE).select_scale(_SCALE_TOLERANCE)

    all_rows = torch.arange(len(sample), device=sample.labels.device)
    train_decoders([Training(head, all_rows, regularisation)], sample, train.total, THOROUGH)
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
