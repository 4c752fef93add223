"""Choose |D| by fitting the last layer at several sizes and scoring each on held-out pixels."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from mmseg_vbll.apis.fitting.last_layer import fit_last_layer, logits_of
from mmseg_vbll.apis.fitting.pixel_sample import PixelSample
from mmseg_vbll.evaluation.tally import CALIBRATION_BINS
from mmseg_vbll.functional import predict
from mmseg_vbll.models import UncertaintyEncoderDecoder

# Effective pixels an image, and the one that is taken where there are no validation images.
_LADDER = (1, 3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000)
_DEFAULT = _LADDER.index(1000)
# NLLs within this share of each other are as good. The stronger prior then wins: it is safer on unlike images.
_NLL_TOLERANCE = 0.02
_MIOU_TOLERANCE = 0.1
_CHUNK = 2**14


@dataclass(frozen=True)
class Scores:
    """Estimates from a weighted sample of pixels. `miou` is a percentage."""

    miou: float
    nll: float
    ece: float


def score(log_probs: Tensor, sample: PixelSample, predicted: Tensor | None = None) -> Scores:
    """Of P×K log probabilities. The most probable class is the one predicted, unless `predicted` says."""
    classes, weights = log_probs.shape[1], sample.weights.double() / sample.weights.sum()
    predicted = log_probs.max(1).indices if predicted is None else predicted
    right, confidence = predicted == sample.labels, log_probs.gather(1, predicted[:, None])[:, 0].exp()
    both = torch.bincount(predicted, weights * right, classes)
    either = torch.bincount(predicted, weights, classes) + torch.bincount(sample.labels, weights, classes) - both
    bins = (confidence * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)
    return Scores(
        miou=100 * float((both / either).nanmean()),
        nll=-float(weights @ log_probs.gather(1, sample.labels[:, None])[:, 0].double()),
        ece=float(torch.bincount(bins, weights * (right.float() - confidence)).abs().sum()),
    )


@dataclass(frozen=True)
class Choice:
    """`scale_only` says that the mean is a multiple of the plain layer."""

    effective_pixels: int
    scale_only: bool
    before: Scores
    after: Scores


class _Search:
    def __init__(
        self,
        model: UncertaintyEncoderDecoder,
        train: PixelSample,
        judge: PixelSample,
        images: int,
        threshold: float,
    ) -> None:
        self._model, self._train, self._judge, self._images = model, train, judge, images
        self._start = copy.deepcopy(self._layer().state_dict())
        self._fits: dict[tuple[int, bool], tuple[Scores, dict[str, Tensor]]] = {}
        self.progress = tqdm(desc="Fitting", unit=" layers")
        with torch.no_grad():
            plain = model.decode_head.conv_seg
            logits = judge.features @ plain.weight.flatten(1).T + plain.bias
            predicted = logits.max(1).indices
            logits[:, -1] += threshold
            self.before = score(logits.log_softmax(1), judge, predicted)

    def _layer(self) -> torch.nn.Module:
        return torch.nn.ModuleList([self._model.decode_head.conv_seg, self._model.decode_head.posterior])

    def scores(self, rung: int, scale_only: bool) -> Scores:
        if (rung, scale_only) not in self._fits:
            head, model = self._model.decode_head, self._model
            self._layer().load_state_dict(self._start)
            # The same batches for every size, so that only the size differs.
            with torch.random.fork_rng([] if self._train.labels.is_cpu else [self._train.labels.device]):
                torch.manual_seed(0)
                fit_last_layer(head, self._train, self._images * _LADDER[rung], scale_only)
            with torch.no_grad():
                chunks = (logits_of(head, features) for features in self._judge.features.split(_CHUNK))
                log_probs = torch.cat(
                    [predict(part, model.estimator, model.keep_labels).log_probs for part in chunks]
                )
            self._fits[rung, scale_only] = score(log_probs, self._judge), copy.deepcopy(self._layer().state_dict())
            self.progress.update()
        return self._fits[rung, scale_only][0]

    def keeps_miou(self, rung: int, scale_only: bool) -> bool:
        return self.scores(rung, scale_only).miou >= self.before.miou - _MIOU_TOLERANCE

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

    def take(self, rung: int, scale_only: bool) -> Choice:
        after = self.scores(rung, scale_only)
        self._layer().load_state_dict(self._fits[rung, scale_only][1])
        return Choice(_LADDER[rung], scale_only, self.before, after)


def fit_at_best_size(
    model: UncertaintyEncoderDecoder, train: PixelSample, val: PixelSample | None, images: int, threshold: float
) -> Choice:
    """Leave the chosen last layer in the model. `images` is the length of the training set.

    `threshold` was taken off a one-channel head's logit, and is put back to score that head's probabilities.
    A free mean must keep mIoU, which it may not after training with class weights, and must beat the plain
    layer rescaled. One that only ties on validation images tends to lose on others.
    """
    search = _Search(model, train, val or train, images, threshold)
    with search.progress:
        if val is None:
            return search.take(_DEFAULT, model.keep_labels or not search.keeps_miou(_DEFAULT, False))
        rung, scale_only = search.lowest_rung(True), True
        if not model.keep_labels:
            free = search.lowest_rung(False)
            if search.keeps_miou(free, False) and search.nll(free, False) < search.nll(rung, True):
                rung, scale_only = free, False
        return search.take(search.stronger_rung(rung, scale_only), scale_only)
