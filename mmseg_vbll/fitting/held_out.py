"""A model's outputs at a sample of held-out pixels, on which `unknown` and `unfamiliar` are set."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.fitting.pixel_sampling import ImagePoints, Window, draw_points
from mmseg_vbll.functional import LogitDistribution
from mmseg_vbll.io.masks import is_sparse
from mmseg_vbll.models.scorers import Maps
from mmseg_vbll.models.segmentors.coarse_outputs import Channels, coarse_outputs
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder, merge_maps

# The sample has this many pixels, or fewer where they would have more than this many logits.
_PIXELS, _LOGITS = 2**17, 2**22


@dataclass(frozen=True)
class HeldOutSample:
    """Each network's outputs at P pixels, their labels, and how many pixels each stands for.

    `counts` says how many of the pixels each image has, in order. Void has the label that follows the classes.
    `sparse` says which images have only strokes for labels.
    """

    outputs: list[tuple[LogitDistribution, Maps]]
    labels: Tensor
    areas: Tensor
    counts: list[int]
    sparse: list[bool]

    def labelled(self, log_probs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """P×K `log_probs`, the labels and the areas, without void."""
        known = self.labels < log_probs.shape[1]
        return log_probs[known], self.labels[known], self.areas[known]


def _read(network: UncertaintyEncoderDecoder, image: ImagePoints) -> tuple[Tensor, Channels]:
    channels = []

    def rows_of(window: Window) -> Tensor:
        stack, found = coarse_outputs(
            network.decode_head, network.ready_scorers(), network.extract_feat(window.inputs)
        )
        channels.append(found)
        return window.rows(stack)

    return image.read(network, rows_of), channels[0]


@torch.no_grad()
def sample_outputs(model: UncertaintyEncoderDecoder, images: Collection[dict[str, Any]]) -> HeldOutSample:
    """Run the model on images that a test pipeline has packed with their masks."""
    each = max(1, min(_PIXELS, _LOGITS // model.num_classes) // len(images))
    reads, labels, areas, sparse = [], [], [], []
    for image in draw_points(model, images, each, void=True):
        reads.append([_read(network, image) for network in model.networks()])
        labels.append(image.labels)
        areas.append(image.areas)
        sparse.append(is_sparse(image.mask.numpy(), model.num_classes))
    outputs = []
    for of_one_network in zip(*reads, strict=True):
        rows, channels = zip(*of_one_network, strict=True)
        outputs.append(channels[0].split(torch.cat(rows)))
    return HeldOutSample(outputs, torch.cat(labels), torch.cat(areas), list(map(len, labels)), sparse)


def _weighted_median(values: Tensor, weights: Tensor) -> Tensor:
    values, order = values.sort()
    return values[torch.searchsorted(weights[order].cumsum(0), weights.sum() / 2)]


def calibrate_unknown(model: UncertaintyEncoderDecoder, sample: HeldOutSample) -> None:
    """Fit the model's UnknownScorer, after which it predicts `unknown`, and record what the images were like."""
    (logits, _), prediction = sample.outputs[0], model.pool(sample.outputs, model.estimator)
    maps, sparse = merge_maps(sample.outputs), torch.tensor(sample.sparse)
    # Strokes lie on the easiest pixels, and the void around them is of known classes too.
    known = sparse.repeat_interleave(torch.tensor(sample.counts)).to(sample.labels.device)
    model.unknown_scorer.fit(
        logits, prediction, maps, sample.areas * (known | (sample.labels < model.num_classes))
    )
    # A new image has no mask, so these medians must include void as its own does.
    unknown = model.unknown_scorer.score_pixels(logits, prediction, maps)["unknown"]
    images = (values.cpu().split(sample.counts) for values in (unknown, sample.areas))
    classes = torch.arange(model.num_classes)
    lacking = torch.stack([~torch.isin(classes, labels) for labels in sample.labels.cpu().split(sample.counts)])
    # A class that has no stroke may still be in the image.
    lacking = lacking[~sparse]
    model.familiarity_scorer.set_state(
        unfamiliarity=torch.stack(list(map(_weighted_median, *images))),
        # Jeffreys' prior, so that few images rule nothing out.
        absent=(lacking.sum(0) + 0.5) / (len(lacking) + 1),
    )
