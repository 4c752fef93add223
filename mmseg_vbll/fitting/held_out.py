"""Sample a model's outputs on held-out images, and set the scales of `unknown` and `unfamiliar` on them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.fitting.model_selection import Scores, best_temperature, score
from mmseg_vbll.fitting.sampling import PackedImages, Window, sample_pixels
from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.models.scorers import Maps
from mmseg_vbll.models.segmentors.coarse_outputs import Channels, coarse_outputs
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder, merge_maps

# The sample has this many pixels, or fewer where they would have more than this many logits.
_PIXELS, _LOGITS = 2**17, 2**22
# A probability can round to 0.
_MOST_LOSS = 70


@dataclass(frozen=True)
class HeldOutSample:
    """A model's outputs at P pixels, void included.

    Attributes:
        outputs: each network's logits and coarse maps.
        labels: the P classes. Void is K.
        weights: how many of its image's pixels each stands for.
        images: the index of each pixel's image.
        sparse: whether that image's labels are only strokes.
    """

    outputs: list[tuple[LogitDistribution, Maps]]
    labels: Tensor
    weights: Tensor
    images: Tensor
    sparse: Tensor

    @property
    def maps(self) -> Maps:
        return merge_maps(self.outputs)

    def predict(self, model: UncertaintyEncoderDecoder) -> Prediction:
        """Return the prediction of the raw posterior."""
        return model.pool(self.outputs, model.estimator)

    def known_weights(self, classes: int) -> Tensor:
        """Return the weights of the pixels of known classes, and 0 for the others."""
        # Strokes lie on the easiest pixels, and the void around them is of known classes too.
        return self.weights * (self.sparse | (self.labels < classes))

    def losses(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each pixel's NLL under P×K log probabilities, and its weight, which is 0 for void."""
        classes = log_probs.shape[1]
        losses = -log_probs.gather(1, self.labels.clamp(max=classes - 1)[:, None].long())[:, 0]
        return losses.clamp(max=_MOST_LOSS), self.weights * (self.labels < classes)

    def best_temperature(self, log_probs: Tensor) -> float:
        """Return the divisor of P×K log probabilities that gives the lowest NLL on whole masks, or 1 with none."""
        rows = (self.labels < log_probs.shape[1]) & ~self.sparse
        return best_temperature(log_probs[rows], self.labels[rows], self.weights[rows]) if rows.any() else 1.0

    def score(self, prediction: Prediction) -> Scores:
        """Score a prediction on the labelled pixels."""
        labelled = self.labels < prediction.log_probs.shape[1]
        return score(prediction.log_probs[labelled], self.labels[labelled], self.weights[labelled])


def sample_outputs(model: UncertaintyEncoderDecoder, images: PackedImages) -> HeldOutSample:
    """Run each of the model's networks on the images, and keep their outputs at the same sampled pixels."""
    layouts: dict[UncertaintyEncoderDecoder, tuple[Channels, int]] = {}
    sparse = torch.zeros(len(images), dtype=torch.bool)

    def read(window: Window) -> Tensor:
        network = window.network
        stack, channels = coarse_outputs(network.decode_head, network.ready_scorers(), window.run_backbone())
        layouts[network], sparse[window.image.index] = (channels, stack.shape[1]), window.image.sparse
        return window.at_points(stack)

    per_image = max(1, min(_PIXELS, _LOGITS // model.num_classes) // len(images))
    sample = sample_pixels(model, images, per_image, read, model.networks(), with_void=True)
    stacks = sample.features.split([width for _, width in layouts.values()], dim=1)
    outputs: list[Any] = [
        channels.split(stack) for (channels, _), stack in zip(layouts.values(), stacks, strict=True)
    ]
    sparse_pixels = sparse.to(sample.images.device)[sample.images]
    return HeldOutSample(outputs, sample.labels, sample.weights, sample.images, sparse_pixels)


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    values, order = values.sort()
    return values[torch.searchsorted(weights[order].cumsum(0), weights.sum() / 2)]


def calibrate_unknown(model: UncertaintyEncoderDecoder, sample: HeldOutSample) -> None:
    """Fit the model's UnknownScorer and FamiliarityScorer, after which it predicts `unknown`."""
    logits, prediction, maps = sample.outputs[0][0], sample.predict(model), sample.maps
    model.unknown_scorer.fit(logits, prediction, maps, sample.known_weights(model.num_classes))

    unknown = model.unknown_scorer.score_pixels(logits, prediction, maps)["unknown"].cpu()
    labels, weights, images = sample.labels.cpu(), sample.weights.cpu(), sample.images.cpu()
    # These medians include void, as those of a new image must, which has no mask.
    medians = [_weighted_median(unknown[images == index], weights[images == index]) for index in images.unique()]
    # Only whole masks show which classes an image lacks.
    whole, classes = images[~sample.sparse.cpu()].unique(), torch.arange(model.num_classes)
    absences = sum((~torch.isin(classes, labels[images == index]) for index in whole), torch.zeros_like(classes))
    # Jeffreys' prior, so that a few images rule nothing out.
    absent = (absences + 0.5) / (len(whole) + 1)
    model.familiarity_scorer.set_state(unfamiliarity=torch.stack(medians), absent=absent)


def reset_unknown(model: UncertaintyEncoderDecoder) -> None:
    """Undo `calibrate_unknown`."""
    model.unknown_scorer.reset()
    model.familiarity_scorer.reset()
