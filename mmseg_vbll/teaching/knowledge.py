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
from mmseg_vbll.teaching.learner import Learner, Prior, Widths, curvature, fit_learner
from mmseg_vbll.teaching.questions import distance_to_known

OVERLAYS = ("epistemic", "unknown")
# The random pixels that stand for the folder.
_TYPICAL = 2048
# What they are worth together, as labels of a starting model's own predictions.
_ANCHOR_WEIGHT = 256
# The most of a starting model's training patches that are compared with.
_BASE_PATCHES = 1024


def _anchor_weights(typical: Tensor, examples: Examples, widths: Widths) -> Tensor:
    """What each random pixel is worth as a label of a starting model's own prediction there."""
    return torch.full((len(typical),), _ANCHOR_WEIGHT / len(typical))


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
            believed = pad(typical[:, widths.features :].softmax(1), (0, classes - widths.base))
            rows, targets = torch.cat([rows, typical]), torch.cat([targets, believed])
            weights = torch.cat([weights, _anchor_weights(typical, examples, widths)])
        prior = Prior.of(widths, typical, present)
        learner = fit_learner(prior, rows, targets, weights, earlier.learner if earlier else None)
        return cls(learner, examples, skipped, typical, encoder.base_bank)

    @cached_property
    def known(self) -> Tensor:
        """The unit-length tokens of pixels whose class is known."""
        labelled = self.learner.prior.widths.unit_tokens(self.examples.rows)
        return torch.cat([labelled, self.base_bank[:: len(self.base_bank) // _BASE_PATCHES + 1]])

    def _distances(self, rows: Tensor) -> Tensor:
        tokens = self.learner.prior.widths.unit_tokens(rows)
        return distance_to_known(tokens, self.known) if len(self.known) else torch.zeros(len(rows))

    @cached_property
    def _distance_range(self) -> list[float]:
        """The distances that the `unknown` overlay runs between, the same in every image."""
        return self._distances(self.typical).quantile(torch.tensor([0.5, 0.999])).tolist()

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
            # The share of a pixel's variance that its own label would remove.
            ratio = curvature(logits.softmax(1))[0] * at_pixels(self.learner.whitened(rows).square().sum(1))
            maps["epistemic"] = ratio / (1 + ratio)
        if "unknown" in overlays:
            low, high = self._distance_range
            maps["unknown"] = ((at_pixels(self._distances(rows)) - low) / (high - low + 1e-6)).clamp(0, 1)
        planes = {name: (255 * values).round().byte().numpy() for name, values in maps.items()}
        if features.valid is not None:
            valid = cv2.resize(
                features.valid.astype(np.uint8), labels.shape[::-1], interpolation=cv2.INTER_NEAREST
            )
            labels, planes = np.where(valid, labels, VOID), {name: plane * valid for name, plane in planes.items()}
        return labels, planes
