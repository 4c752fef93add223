"""Choose |D| by fitting the last layer at several sizes and scoring each on held-out pixels."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmseg_vbll.evaluation.scores import class_iou
from mmseg_vbll.evaluation.tally import CALIBRATION_BINS
from mmseg_vbll.fitting.last_layer import fit_last_layer, logits_of, plain_logits
from mmseg_vbll.fitting.pixel_sample import PixelSample
from mmseg_vbll.functional import predict
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.heads.bayesian import BayesianHead

# Effective pixels an image, and the one that is taken where there are no validation images.
_LADDER = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
_DEFAULT = _LADDER.index(1000)
# NLLs within this share of each other are as good. The stronger prior then wins: it is safer on unlike images.
_NLL_TOLERANCE = 0.02
_MIOU_TOLERANCE = 0.1
_CHUNK = 2**14
# Multiples of the plain layer to try where fitting did worse. A little over 1 offsets the posterior's variance.
_FACTORS = (0.25, 0.35, 0.5, 0.7, 0.85, 0.93, 1, 1.03, 1.07, 1.15, 1.3, 1.6, 2)


@dataclass(frozen=True)
class Scores:
    """Estimates from a weighted sample of pixels. `miou` is a percentage."""

    miou: float
    nll: float
    ece: float

    def loses_miou(self, before: "Scores") -> bool:
        return self.miou < before.miou - _MIOU_TOLERANCE


def score(log_probs: Tensor, labels: Tensor, weights: Tensor, predicted: Tensor | None = None) -> Scores:
    """Score P×K log probabilities. The most probable class is the one predicted, unless `predicted` says."""
    log_probs, labels, weights = log_probs.cpu(), labels.cpu(), weights.cpu().double()
    classes, weights = log_probs.shape[1], weights / weights.sum()
    predicted = log_probs.max(1).indices if predicted is None else predicted.cpu()
    right, confidence = predicted == labels, log_probs.gather(1, predicted[:, None])[:, 0].exp()
    counted = ((predicted, weights * right), (predicted, weights), (labels, weights))
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return Scores(
        miou=float(np.nanmean(class_iou(*(torch.bincount(*pair, classes).numpy() for pair in counted)))),
        nll=-float(weights @ log_probs.gather(1, labels[:, None])[:, 0].double()),
        ece=float(torch.bincount(bins, weights * (right.float() - confidence)).abs().sum()),
    )


@dataclass(frozen=True)
class Fold:
    """A head with a plain last layer, and pixels to fit and to score it on. `train` comes from `images` images."""

    head: BayesianHead
    train: PixelSample
    held_out: PixelSample
    images: float


@dataclass(frozen=True)
class Choice:
    """`scale_only` says that the mean is a multiple of the plain layer.

    With a `factor`, it is that multiple and not the fitted one, and the model must have `keep_labels`.
    """

    effective_pixels: int
    scale_only: bool
    before: Scores
    after: Scores
    factor: float | None = None


def _last_layer(fold: Fold) -> torch.nn.Module:
    return torch.nn.ModuleList([fold.head.conv_seg, fold.head.posterior])


def set_mean(head: BayesianHead, plain: dict[str, Tensor], factor: float) -> None:
    head.conv_seg.load_state_dict({name: factor * values for name, values in plain.items()})


class _Search:
    """Fits and scores every fold at the sizes that are asked for, by their index in `_LADDER`."""

    def __init__(
        self,
        folds: Sequence[Fold],
        estimator: Estimator,
        keep_labels: bool,
        threshold: float,
        schedule: dict[str, int],
    ) -> None:
        self._folds, self._estimator, self._keep_labels, self._schedule = folds, estimator, keep_labels, schedule
        self._layers = torch.nn.ModuleList(map(_last_layer, folds))
        self._start = copy.deepcopy(self._layers.state_dict())
        self._plain = [copy.deepcopy(fold.head.conv_seg.state_dict()) for fold in folds]
        self._truth = [
            torch.cat([getattr(fold.held_out, name) for fold in folds]) for name in ("labels", "weights")
        ]
        self._fits: dict[tuple[int, bool], tuple[Scores, dict[str, Tensor]]] = {}
        self.progress = progress_bar(desc="Fitting", unit=" layers")
        with torch.no_grad():
            logits = torch.cat([plain_logits(fold.head, fold.held_out.features) for fold in folds])
            predicted = logits.max(1).indices
            logits[:, -1] += threshold
            self.before = score(logits.log_softmax(1), self._truth[0], self._truth[1], predicted)

    @torch.no_grad()
    def _score(self, keep_labels: bool) -> Scores:
        chunks = (
            logits_of(fold.head, rows) for fold in self._folds for rows in fold.held_out.features.split(_CHUNK)
        )
        log_probs = torch.cat([predict(part, self._estimator, keep_labels).log_probs for part in chunks])
        return score(log_probs, *self._truth)

    def scores(self, rung: int, scale_only: bool) -> Scores:
        if (rung, scale_only) not in self._fits:
            self._layers.load_state_dict(self._start)
            for fold in self._folds:
                # The same batches for every size, so that only the size differs.
                with torch.random.fork_rng([fold.train.labels.device] if fold.train.labels.is_cuda else []):
                    torch.manual_seed(0)
                    fit_last_layer(
                        fold.head, fold.train, fold.images * _LADDER[rung], scale_only, **self._schedule
                    )
            self._fits[rung, scale_only] = self._score(self._keep_labels), copy.deepcopy(self._layers.state_dict())
            self.progress.update()
        return self._fits[rung, scale_only][0]

    def keeps_miou(self, rung: int, scale_only: bool) -> bool:
        return not self.scores(rung, scale_only).loses_miou(self.before)

    def nll(self, rung: int, scale_only: bool) -> float:
        return self.scores(rung, scale_only).nll if 0 <= rung < len(_LADDER) else float("inf")

    def lowest_rung(self, scale_only: bool) -> int:
        """Walk to the lowest NLL."""
        rung = _DEFAULT
        for step in (1, -1):
            while self.nll(rung + step, scale_only) < 0.999 * self.nll(rung, scale_only):
                rung += step
        return rung

    def stronger_rung(self, rung: int, scale_only: bool) -> int:
        """Walk from there towards the stronger prior while nothing is lost."""
        lowest = self.nll(rung, scale_only)
        limit = max(lowest, min((1 + _NLL_TOLERANCE) * lowest, self.before.nll))
        while self.nll(rung - 1, scale_only) <= limit and self.keeps_miou(rung - 1, scale_only):
            rung -= 1
        return rung

    def _rescaled(self, factor: float) -> Scores:
        for fold, plain in zip(self._folds, self._plain, strict=True):
            set_mean(fold.head, plain, factor)
        return self._score(True)

    def take(self, rung: int, scale_only: bool) -> Choice:
        """Leave that fit in the heads. If it did worse than the plain layer, that layer becomes its mean."""
        after, fitted = self.scores(rung, scale_only), self._fits[rung, scale_only][1]
        self._layers.load_state_dict(fitted)
        if after.loses_miou(self.before) or after.nll > self.before.nll:
            factor = min(_FACTORS, key=lambda factor: self._rescaled(factor).nll)
            rescaled = self._rescaled(factor)
            if after.loses_miou(self.before) or rescaled.nll < after.nll:
                return Choice(_LADDER[rung], True, self.before, rescaled, factor)
            self._layers.load_state_dict(fitted)
        return Choice(_LADDER[rung], scale_only, self.before, after)


def choose_size(
    folds: Sequence[Fold], estimator: Estimator, keep_labels: bool = False, threshold: float = 0, **schedule: int
) -> Choice:
    """Choose |D| on the folds' held-out pixels, and leave each fold's head fitted at it.

    A free mean must keep mIoU, which it may not after training with class weights, and must beat the plain
    layer rescaled. One that only ties on held-out images tends to lose on others.
    """
    search = _Search(folds, estimator, keep_labels, threshold, schedule)
    with search.progress:
        rung, scale_only = search.lowest_rung(True), True
        if not keep_labels:
            free = search.lowest_rung(False)
            if search.keeps_miou(free, False) and search.nll(free, False) < search.nll(rung, True):
                rung, scale_only = free, False
        return search.take(search.stronger_rung(rung, scale_only), scale_only)


def fit_at_best_size(
    model: UncertaintyEncoderDecoder, train: PixelSample, val: PixelSample | None, images: int, threshold: float
) -> Choice:
    """Leave the chosen last layer in the model. `images` is the length of the training set.

    `threshold` was taken off a one-channel head's logit, and is put back to score that head's probabilities.
    """
    folds = [Fold(model.decode_head, train, val or train, images)]
    if val is not None:
        return choose_size(folds, model.estimator, model.keep_labels, threshold)
    search = _Search(folds, model.estimator, model.keep_labels, threshold, {})
    with search.progress:
        return search.take(_DEFAULT, model.keep_labels or not search.keeps_miou(_DEFAULT, False))
