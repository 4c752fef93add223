"""Fit everything above a frozen network. Its settings are chosen by cross-validation over images."""

import copy
import itertools

import torch
from torch import Tensor

from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.feature_sampling import NOVELTY_PIXELS
from mmseg_vbll.fitting.frozen_sample import FrozenSample, sample_frozen
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.last_layer import fit_last_layer, plain_logits
from mmseg_vbll.fitting.pixel_decoder import Regularisation, decoded, train_decoder
from mmseg_vbll.fitting.size_search import Choice, Fold, choose_size, score, set_mean
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.heads.detail import VBLLDetailHead
from mmseg_vbll.models.scorers import PatchDistanceScorer

_FOLDS = 4
_REGULARISATIONS = (Regularisation(0.2, 0.03), Regularisation(0.5, 0.3), Regularisation(0.7, 1.5))
_TEMPERATURES = (0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4)
# A last layer of so few features needs less than a stock head's.
_SCHEDULE = dict(steps=150, batch_size=1024)
# The pixels of each side of a fold on which the last layer is fitted and scored.
_FOLD_PIXELS = 2**15
_TOO_FEW = "A frozen network needs at least two labelled training images besides the held-out ones. Label more."


def _some_of(rows: Tensor, count: int) -> Tensor:
    return rows[:: len(rows) // count + 1]


def _folds(head: VBLLDetailHead, sample: FrozenSample, images: int, regularisation: Regularisation) -> list[Fold]:
    """Each holds out a run of consecutive images, since neighbours in a video or a tile are near copies."""
    everything = torch.arange(len(sample.pixels), device=sample.pixels.labels.device)
    count, starts = min(_FOLDS, len(sample.ends)), [0, *sample.ends]
    bounds = [starts[index * len(sample.ends) // count] for index in range(count + 1)]
    folds = []
    for start, end in itertools.pairwise(bounds):
        own, rows = copy.deepcopy(head), torch.cat([everything[:start], everything[end:]])
        train_decoder(own, sample.pixels, rows, images, regularisation)
        train, held_out = (
            decoded(own, sample.pixels[_some_of(side, _FOLD_PIXELS)]) for side in (rows, everything[start:end])
        )
        folds.append(Fold(own, train, held_out, images * len(rows) / len(everything)))
    return folds


@torch.no_grad()
def _calibrated_nll(folds: list[Fold]) -> float:
    """The held-out NLL at the best temperature, since the last layer's prior will correct overconfidence."""
    logits = torch.cat([plain_logits(fold.head, fold.held_out.features) for fold in folds])
    labels, weights = (
        torch.cat([getattr(fold.held_out, name) for fold in folds]) for name in ("labels", "weights")
    )
    return min(score((logits / temperature).log_softmax(1), labels, weights).nll for temperature in _TEMPERATURES)


def fit_frozen_network(
    model: UncertaintyEncoderDecoder,
    network: UncertaintyEncoderDecoder,
    images: LabelledImages,
    total: int,
) -> Choice:
    """Fit `network`, which is `model` or its second opinion, on `images` of a training set of `total`."""
    head = network.decode_head
    if len(images) < 2:
        raise DataError(_TOO_FEW)
    with progress_bar(images, "Reading train", unit="image") as progress:
        sample = sample_frozen(model, network, progress)
    if len(sample.ends) < 2 or not len(sample.tokens):
        raise DataError(_TOO_FEW)
    candidates = progress_bar(_REGULARISATIONS, "Cross-validating", unit="setting")
    tried = ((_folds(head, sample, total, regularisation), regularisation) for regularisation in candidates)
    folds, regularisation = min(tried, key=lambda entry: _calibrated_nll(entry[0]))
    choice = choose_size(folds, network.estimator, False, 0, **_SCHEDULE)

    everything = torch.arange(len(sample.pixels), device=sample.pixels.labels.device)
    train_decoder(head, sample.pixels, everything, total, regularisation)
    features, plain = decoded(head, sample.pixels), copy.deepcopy(head.conv_seg.state_dict())
    fit_last_layer(head, features, total * choice.effective_pixels, choice.scale_only, **_SCHEDULE)
    if choice.factor is not None:
        set_mean(head, plain, choice.factor)
    # With a second opinion, `novelty` stays the first network's.
    if network is model:
        rows = _some_of(everything, NOVELTY_PIXELS)
        head.fit_novelty(
            torch.cat([features.features[rows], sample.pixels.features[rows]], 1), features.weights[rows]
        )
    for scorer in network.scorers.values():
        if isinstance(scorer, PatchDistanceScorer):
            scorer.fit(sample.tokens, sample.shares)
    return choice
