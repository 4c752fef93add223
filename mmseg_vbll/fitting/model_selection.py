"""Choose |D| and the form of the mean, by fitting the last layer several times and scoring held-out pixels."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize_scalar
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from mmseg_vbll.evaluation.scores import class_iou, sample_calibration_error
from mmseg_vbll.fitting.last_layer import fit_last_layer, logit_distribution, mean_logits, set_mean
from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.functional import predict
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.log import progress_bar
from mmseg_vbll.models.heads.bayesian import BayesianHead

#: The candidates for |D|, per training image.
EFFECTIVE_PIXELS_GRID = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
_DEFAULT_INDEX = EFFECTIVE_PIXELS_GRID.index(1000)
_MIOU_TOLERANCE = 0.1
_CHUNK_PIXELS = 2**14
# Multiples of the plain layer to try where fitting did worse. A little over 1 offsets the posterior's variance.
_FALLBACK_SCALES = (0.25, 0.35, 0.5, 0.7, 0.85, 0.93, 1, 1.03, 1.07, 1.15, 1.3, 1.6, 2)
# The multiples that a frozen backbone's decoder chooses from: 0.15 to 1, evenly in the log.
_SCALES = tuple(1.1**power for power in range(-20, 1))


@dataclass(frozen=True)
class Scores:
    """Estimates from a weighted sample of pixels. `miou` is a percentage."""

    miou: float
    nll: float
    ece: float

    def loses_miou(self, before: "Scores") -> bool:
        return self.miou < before.miou - _MIOU_TOLERANCE


def score(log_probs: Tensor, labels: Tensor, weights: Tensor, predicted: Tensor | None = None) -> Scores:
    """Score P×K log probabilities. `predicted` defaults to the most probable classes."""
    log_probs, labels, weights = log_probs.detach().cpu(), labels.cpu(), weights.cpu().double()
    classes, weights = log_probs.shape[1], weights / weights.sum()
    predicted = log_probs.max(1).indices if predicted is None else predicted.cpu()
    correct, confidence = predicted == labels, log_probs.gather(1, predicted[:, None])[:, 0].exp()
    iou = class_iou(
        np.bincount(predicted, weights * correct, classes),
        np.bincount(predicted, weights, classes),
        np.bincount(labels, weights, classes),
    )
    ece = sample_calibration_error(correct.numpy(), confidence.numpy(), weights.numpy())
    nll = -weights @ log_probs.gather(1, labels[:, None])[:, 0].double()
    return Scores(float(np.nanmean(iou)), float(nll), ece)


def best_temperature(logits: Tensor, labels: Tensor, weights: Tensor) -> float:
    """Return the divisor of P×K×… logits that gives P×… weighted labels the lowest NLL."""
    # A probability of 0 would make every NLL infinite.
    logits = logits.log_softmax(1).clamp(min=-70)

    def nll(temperature: float) -> float:
        return float((weights * cross_entropy(logits / temperature, labels.long(), reduction="none")).mean())

    return round(float(minimize_scalar(nll, bounds=(0.25, 8), options=dict(xatol=1e-3)).x), 3)


@dataclass(frozen=True)
class Fold:
    """A head with a plain last layer, and the pixels to fit and to score it on.

    `train_images` is the number of images that `train` stands for.
    """

    head: BayesianHead
    train: PixelSample
    held_out: PixelSample
    train_images: float


def score_held_out(folds: Sequence[Fold], log_probs: Tensor, predicted: Tensor | None = None) -> Scores:
    """Score P×K log probabilities of the folds' held-out pixels, concatenated."""
    labels = torch.cat([fold.held_out.labels for fold in folds])
    return score(log_probs, labels, torch.cat([fold.held_out.weights for fold in folds]), predicted)


@torch.no_grad()
def held_out_logits(folds: Sequence[Fold]) -> Tensor:
    """Return the P×K mean logits of the folds' held-out pixels, concatenated."""
    return torch.cat([mean_logits(fold.head, fold.held_out.features) for fold in folds])


@dataclass(frozen=True)
class Selection:
    """The chosen settings of a last layer.

    Attributes:
        effective_pixels: |D| per training image.
        scale_only: whether the mean is a multiple of the plain layer.
        before: the plain layer's scores.
        after: the chosen layer's.
        fallback_scale: that multiple, if it replaced the fitted mean. The model needs `keep_labels`.
    """

    effective_pixels: int
    scale_only: bool
    before: Scores
    after: Scores
    fallback_scale: float | None = None


class GridSearch:
    """Fits and scores the folds at points of `EFFECTIVE_PIXELS_GRID`, and leaves the selected fit in their heads.

    Args:
        folds: their held-out pixels are scored together.
        estimator: turns logit distributions into probabilities.
        keep_labels: allow only a multiple of the plain layer as the mean, and predict its labels.
        threshold_logit: added to the last class's plain logit, to score a one-channel head's own probabilities.
        schedule: keyword arguments for `fit_last_layer`.
    """

    def __init__(
        self,
        folds: Sequence[Fold],
        estimator: Estimator,
        keep_labels: bool = False,
        threshold_logit: float = 0,
        schedule: Mapping[str, int] | None = None,
    ) -> None:
        self._folds, self._estimator, self._keep_labels = folds, estimator, keep_labels
        self._schedule = schedule or {}
        self._layers = nn.ModuleList(part for fold in folds for part in (fold.head.conv_seg, fold.head.posterior))
        self._initial_state = copy.deepcopy(self._layers.state_dict())
        self._plain_layers = [copy.deepcopy(fold.head.conv_seg) for fold in folds]
        self._fits: dict[tuple[int, bool], tuple[Scores, dict[str, Tensor]]] = {}
        self._progress = progress_bar(desc="Fitting", unit=" layers")
        logits = held_out_logits(folds)
        predicted = logits.max(1).indices
        logits[:, -1] += threshold_logit
        self.before = score_held_out(folds, logits.log_softmax(1), predicted)

    def select_best(self) -> Selection:
        """Select by held-out NLL.

        A free mean must keep mIoU, which it may not after training with class weights, and must beat the rescaled
        plain layer. One that only ties on held-out images tends to lose on others.
        """
        with self._progress:
            index, scale_only = self.lowest_nll_index(scale_only=True), True
            if not self._keep_labels:
                free = self.lowest_nll_index(scale_only=False)
                if self._keeps_miou(free, False) and self._nll(free, False) < self._nll(index, True):
                    index, scale_only = free, False
            return self._select(index, scale_only, always_rescale=True)

    def select_scale(self, tolerance: float) -> Selection:
        """Take the default |D|, and the smallest multiple of the plain layer within a share of the lowest NLL."""
        with self._progress:
            self.scores(_DEFAULT_INDEX, scale_only=True)
        nlls = {scale: self._rescale_plain_layers(scale).nll for scale in _SCALES}
        lowest = min(nlls.values())
        limit = max(lowest, min((1 + tolerance) * lowest, self.before.nll))
        scale = min(scale for scale, nll in nlls.items() if nll <= limit)
        after = self._rescale_plain_layers(scale)
        return Selection(EFFECTIVE_PIXELS_GRID[_DEFAULT_INDEX], True, self.before, after, scale)

    def select_default(self) -> Selection:
        """Select the default |D|, where the pixels to score are the training pixels."""
        with self._progress:
            scale_only = self._keep_labels or not self._keeps_miou(_DEFAULT_INDEX, False)
            return self._select(_DEFAULT_INDEX, scale_only)

    def lowest_nll_index(self, scale_only: bool) -> int:
        """Walk downhill from the default."""
        index = _DEFAULT_INDEX
        for step in (1, -1):
            while self._nll(index + step, scale_only) < 0.999 * self._nll(index, scale_only):
                index += step
        return index

    def scores(self, index: int, scale_only: bool) -> Scores:
        """Return the scores at a point of the grid, which is fitted the first time."""
        if (index, scale_only) not in self._fits:
            self._layers.load_state_dict(self._initial_state)
            for fold in self._folds:
                dataset_size, device = fold.train_images * EFFECTIVE_PIXELS_GRID[index], fold.train.labels.device
                # Every fit gets the same batches, so that only the settings differ.
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    torch.manual_seed(0)
                    fit_last_layer(fold.head, fold.train, dataset_size, scale_only, **self._schedule)
            state = copy.deepcopy(self._layers.state_dict())
            self._fits[index, scale_only] = self._score_heads(self._keep_labels), state
            self._progress.update()
        return self._fits[index, scale_only][0]

    def _nll(self, index: int, scale_only: bool) -> float:
        return self.scores(index, scale_only).nll if 0 <= index < len(EFFECTIVE_PIXELS_GRID) else math.inf

    def _keeps_miou(self, index: int, scale_only: bool) -> bool:
        return not self.scores(index, scale_only).loses_miou(self.before)

    @torch.no_grad()
    def _score_heads(self, keep_labels: bool) -> Scores:
        log_probs = [
            predict(logit_distribution(fold.head, chunk), self._estimator, keep_labels).log_probs
            for fold in self._folds
            for chunk in fold.held_out.features.split(_CHUNK_PIXELS)
        ]
        return score_held_out(self._folds, torch.cat(log_probs))

    def _rescale_plain_layers(self, scale: float) -> Scores:
        for fold, plain in zip(self._folds, self._plain_layers, strict=True):
            set_mean(fold.head, plain, scale)
        return self._score_heads(keep_labels=True)

    def _select(self, index: int, scale_only: bool, always_rescale: bool = False) -> Selection:
        """Load that fit into the heads. A multiple of the plain layer becomes its mean, if that does better.

        Multiples are tried if the fit did worse than the plain layer, or with `always_rescale`.
        """
        after, effective_pixels = self.scores(index, scale_only), EFFECTIVE_PIXELS_GRID[index]
        _, state = self._fits[index, scale_only]
        self._layers.load_state_dict(state)
        if always_rescale or after.loses_miou(self.before) or after.nll > self.before.nll:
            scale = min(_FALLBACK_SCALES, key=lambda scale: self._rescale_plain_layers(scale).nll)
            rescaled = self._rescale_plain_layers(scale)
            if after.loses_miou(self.before) or rescaled.nll < after.nll:
                return Selection(effective_pixels, True, self.before, rescaled, scale)
            self._layers.load_state_dict(state)
        return Selection(effective_pixels, scale_only, self.before, after)
