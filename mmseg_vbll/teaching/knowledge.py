"""All that a session has learned from its labels at one moment, and the prediction that it draws on an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from mmseg_vbll.io.annotations.shapes import VOID
from mmseg_vbll.teaching.encoder import Encoder, Features
from mmseg_vbll.teaching.examples import Examples
from mmseg_vbll.teaching.learner import Learner, Prior, curvature, fit_learner
from mmseg_vbll.teaching.questions import distance_to_known

OVERLAYS = ("epistemic", "unknown")
# The random pixels that stand for the folder.
_TYPICAL = 2048
# Some of them hold a starting model to its own predictions, and are together worth this many labels.
_ANCHORS, _ANCHOR_WEIGHT = 1024, 64
# An overlay is at its brightest on this share of the folder.
_BRIGHTEST = 0.002


def _anchor_weights(anchors: Tensor, examples: Examples, encoder: Encoder) -> Tensor:
    """An anchor yields to a label of another class that is more like it than what the starting model has seen."""
    widths, weights = encoder.widths, torch.full((len(anchors),), _ANCHOR_WEIGHT / len(anchors))
    if not (len(examples.labels) and len(encoder.base_bank)):
        return weights
    tokens = widths.unit_tokens(anchors)
    similarity, nearest = (tokens @ widths.unit_tokens(examples.rows).T).max(1)
    differs = examples.labels[nearest] != anchors[:, widths.features :].argmax(1)
    is_nearer = 1 - similarity < distance_to_known(tokens, _thinned(encoder.base_bank))
    return weights * ~(differs & is_nearer)


def _thinned(bank: Tensor) -> Tensor:
    """Few enough of a starting model's patches to compare with at each stroke."""
    return bank[:: len(bank) // _ANCHORS + 1]


@dataclass(frozen=True)
class Knowledge:
    """Nothing in it changes, so any thread may use it.

    Attributes:
        learner: the posterior.
        examples: the labelled pixels.
        skipped: the rows of the pixels whose class the user could not tell.
        typical: the rows of random pixels.
        base_bank: the unit-length tokens that a starting model learned from.
    """

    learner: Learner
    examples: Examples
    skipped: Tensor
    typical: Tensor
    base_bank: Tensor

    @classmethod
    def learn(
        cls, examples: Examples, skipped: Tensor, classes: int, encoder: Encoder, earlier: "Knowledge | None"
    ) -> "Knowledge | None":
        """None if fewer than two classes can be predicted. Some part must be encoded."""
        present = torch.bincount(examples.labels, minlength=classes) > 0
        present[: encoder.widths.base] = True
        typical, _ = encoder.candidates(_TYPICAL, np.random.default_rng(0))
        if present.sum() < 2 or not len(typical):
            return None
        widths, rows, weights = encoder.widths, examples.rows, examples.weights
        targets = torch.eye(classes)[examples.labels]
        if widths.base:
            anchors = typical[:_ANCHORS]
            believed = pad(anchors[:, widths.features :].softmax(1), (0, classes - widths.base))
            rows, targets = torch.cat([rows, anchors]), torch.cat([targets, believed])
            weights = torch.cat([weights, _anchor_weights(anchors, examples, encoder)])
        prior = Prior.of(widths, typical, present)
        learner = fit_learner(prior, rows, targets, weights, earlier.learner if earlier else None)
        return cls(learner, examples, skipped, typical, encoder.base_bank)

    @cached_property
    def known(self) -> Tensor:
        """The unit-length tokens of pixels whose class is known."""
        labelled = self.learner.prior.widths.unit_tokens(self.examples.rows)
        return torch.cat([labelled, _thinned(self.base_bank)])

    def _distances(self, rows: Tensor) -> Tensor:
        tokens = self.learner.prior.widths.unit_tokens(rows)
        return distance_to_known(tokens, self.known) if len(self.known) else torch.zeros(len(rows))

    def _variances(self, rows: Tensor) -> Tensor:
        return self.learner.whitened(rows).square().sum(1)

    @cached_property
    def _unknown_range(self) -> list[float]:
        """The distances that the overlay runs between, the same in every image."""
        return self._distances(self.typical).quantile(torch.tensor([0.5, 1 - _BRIGHTEST])).tolist()

    @cached_property
    def _most_epistemic(self) -> float:
        doubt = curvature(self.learner.logits(self.typical).softmax(1))
        return float((doubt * self._variances(self.typical)).quantile(1 - _BRIGHTEST))

    def logits(self, features: Features) -> Tensor:
        """The 1×K×h×w mean logits, at the filters' resolution."""
        (weight, bias), size = self.learner.linear_layer(), features.levels[0].shape[2:]
        logits = bias[:, None].repeat(1, size.numel())
        weights = weight.split([level.shape[1] for level in features.levels], dim=1)
        for level, level_weight in zip(features.levels, weights, strict=True):
            if level.shape[2:] == size:
                logits.addmm_(level_weight, level[0].flatten(1))
            else:
                coarse = (level_weight @ level[0].flatten(1)).view(1, -1, *level.shape[2:])
                logits += interpolate(coarse, size, mode="bilinear")[0].flatten(1)
        return logits.view(1, -1, *size)

    def draw(self, features: Features, overlays: Sequence[str]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The h×w labels and the named overlays, as bytes."""
        logits, patches = self.logits(features), features.levels[1].shape[2:]
        labels, maps = logits[0].max(0).indices.byte().numpy(), {}

        def at_pixels(of_patches: Tensor) -> Tensor:
            return interpolate(of_patches.view(1, 1, *patches), logits.shape[2:], mode="bilinear")[0, 0]

        if overlays:
            rows = features.at((np.argwhere(np.ones(patches)) + 0.5) * features.size / patches - 0.5)
        if "epistemic" in overlays:
            # To second order, this is twice the mutual information between the label and the weights.
            information = curvature(logits.softmax(1))[0] * at_pixels(self._variances(rows))
            maps["epistemic"] = information / (self._most_epistemic + 1e-6)
        if "unknown" in overlays:
            low, high = self._unknown_range
            maps["unknown"] = (at_pixels(self._distances(rows)) - low) / (high - low + 1e-6)
        planes = {name: (255 * values.clamp(0, 1)).round().byte().numpy() for name, values in maps.items()}
        if features.valid is not None:
            valid = cv2.resize(
                features.valid.astype(np.uint8), labels.shape[::-1], interpolation=cv2.INTER_NEAREST
            )
            labels, planes = np.where(valid, labels, VOID), {name: plane * valid for name, plane in planes.items()}
        return labels, planes
