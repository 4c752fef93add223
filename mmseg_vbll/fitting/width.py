"""Estimate how much models from other training images would disagree, and give a model's maps that size.

The image is the unit of evidence. A frozen backbone's decoder is refitted on halves of the images. A trained
network cannot be refitted, and its estimate is half the gap between its held-out and its training loss.
Few images give a rough estimate, so the width is the usual one unless the estimate rules that out.
"""

import copy
import itertools
import math

import torch
from torch import Tensor

from mmseg_vbll.fitting.decoders import Training, decode, train_decoders
from mmseg_vbll.fitting.frozen_network import REFIT_REGULARISATION
from mmseg_vbll.fitting.held_out import HeldOutSample, sample_outputs
from mmseg_vbll.fitting.last_layer import logit_distribution, mean_logits
from mmseg_vbll.fitting.model_selection import best_temperature
from mmseg_vbll.fitting.sampling import PackedImages, PixelSample
from mmseg_vbll.functional import Prediction, predict
from mmseg_vbll.functional.numerics import entropy
from mmseg_vbll.functional.width import fit_width, widened
from mmseg_vbll.models import UncertaintyDepthEstimator, UncertaintyEncoderDecoder, VBLLDetailHead
from mmseg_vbll.models.scorers import PATCH_VARIANCE, PatchDistanceScorer

# Halves are made of runs of consecutive images, since neighbours in a video or a tile are near copies.
_RUNS, _SPLITS = 8, 3
_PROBE_PIXELS, _DEPTH_PIXELS = 2**15, 2**12
# However large the estimate, some doubt stays in the data. Otherwise the factor would grow without limit.
_MOST_SHARE = 0.9
# An estimate from n images is trusted to within a factor of exp(_ERROR / √n), which is 2 for 20 images.
_ERROR = 3
# The usual widths, from compare_epistemic.py: the epistemic share of a trained network's entropy, and the factor
# for a patch variance of 1 in each of the tokens' dimensions, which is about that of the training patches.
_USUAL_SHARE, _USUAL_FACTOR = 0.1, 0.12


def _mean(values: Tensor, weights: Tensor) -> float:
    return float(weights @ values / weights.sum())


def _share(part: float, totals: Tensor, weights: Tensor) -> float:
    return min(part / max(_mean(totals, weights), 1e-20), _MOST_SHARE)


def _set_width(
    model: UncertaintyEncoderDecoder, held_out: HeldOutSample, raw: Prediction, share: float, images: float
) -> None:
    """Of the epistemic shares that an estimate from that many `images` allows, set the nearest to the usual."""
    weights, log_variance = held_out.known_weights(model.num_classes), held_out.maps.get(PATCH_VARIANCE)
    usual = _USUAL_SHARE
    if log_variance is not None:
        scorer = next(module for module in model.modules() if isinstance(module, PatchDistanceScorer))
        factor = _USUAL_FACTOR / math.sqrt(len(scorer.covariance))
        usual = _share(
            _mean(widened(raw.epistemic, raw.aleatoric, factor, log_variance), weights), raw.total, weights
        )
    error = math.exp(_ERROR / math.sqrt(images))
    share = min(max(usual, share / error), share * error)
    factor = fit_width(raw.epistemic, raw.aleatoric, weights, share, log_variance)
    model.width.set_state(factor=torch.tensor(factor))


def halves(images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Split the indices of two or more images at random into two sets of whole runs."""
    runs = min(_RUNS, len(images))
    run_of_image = torch.arange(len(images)) * runs // len(images)
    in_first = (torch.randperm(runs, generator=generator)[run_of_image] < runs // 2).to(images.device)
    return images[in_first], images[~in_first]


def _unseen_logits(head: VBLLDetailHead, train: PixelSample, probes: PixelSample) -> Tensor:
    """P×K×splits logits of the `probes`. Each split gives every image one refit that has not seen it."""
    logits = probes.features.new_empty(len(probes), head.num_classes, _SPLITS)
    generator, images = torch.Generator().manual_seed(0), train.images.unique()
    pairs = [pair for _ in range(_SPLITS) for pair in itertools.permutations(halves(images, generator))]
    refits = [Training(copy.deepcopy(head), train.rows_from(seen), REFIT_REGULARISATION) for seen, _ in pairs]
    train_decoders(refits, train, len(images) // 2)
    with torch.no_grad():
        for index, (refit, (_, unseen)) in enumerate(zip(refits, pairs, strict=True)):
            rows = probes.rows_from(unseen)
            logits[rows, :, index // 2] = mean_logits(refit.head, decode(refit.head, probes.features[rows]))
    return logits


def set_width_by_refits(model: UncertaintyEncoderDecoder, train: PixelSample, held_out: HeldOutSample) -> None:
    """For a frozen backbone, with its training pixels from `sample_inputs`.

    Fits on random halves of n images share half of them, and so disagree about as much as fits on n others would.
    """
    head, probes = model.decode_head, train[:: len(train) // _PROBE_PIXELS + 1]
    logits = _unseen_logits(head, train, probes)
    temperature = best_temperature(logits, probes.labels[:, None].expand(-1, _SPLITS), probes.weights[:, None])
    log_probs = (logits / temperature).log_softmax(1)
    information = entropy(log_probs.logsumexp(2) - math.log(_SPLITS)) - entropy(log_probs).mean(1)
    with torch.no_grad():
        totals = predict(logit_distribution(head, decode(head, probes.features)), model.estimator).total
    share = _share(_mean(information, probes.weights) * _SPLITS / (_SPLITS - 1), totals, probes.weights)
    # Kish's effective number: where a few odd images hold most of the disagreement, only those are evidence.
    by_image = torch.bincount(probes.images.cpu(), (information * probes.weights).cpu()).double().clamp(min=1e-20)
    images = float(by_image.sum().square() / by_image.square().sum())
    _set_width(model, held_out, held_out.predict(model), share, images)


def half_the_gap(held_out: Tensor, train: Tensor) -> float:
    """Half the gap between two sets of images' mean losses. A gap counts as no smaller than its standard error.

    A few easy held-out images can hide the gap, and the map would then say that no label helps.
    """
    spread = torch.cat([held_out - held_out.mean(), train - train.mean()])
    variance = spread.square().sum() / max(len(spread) - 2, 1)
    standard_error = (variance * (1 / len(held_out) + 1 / len(train))).sqrt()
    return float(torch.maximum(held_out.mean() - train.mean(), standard_error)) / 2


def _image_losses(sample: HeldOutSample, prediction: Prediction, temperature: float) -> Tensor:
    """The NLL of each image that has a whole mask. Strokes lie on the easiest pixels, and would hide the gap."""
    losses, weights = sample.losses((prediction.log_probs / temperature).log_softmax(1))
    weights = weights * ~sample.sparse
    sums, totals = (torch.bincount(sample.images.cpu(), values.cpu()) for values in (losses * weights, weights))
    return sums[totals > 0] / totals[totals > 0]


def set_width_by_gap(model: UncertaintyEncoderDecoder, train: PackedImages, held_out: HeldOutSample) -> None:
    """For a trained network, with some of the images that it learned from. Strokes alone leave the width unset."""
    seen = sample_outputs(model, train)
    predictions = held_out.predict(model), seen.predict(model)
    # Overconfidence widens the gap too, and more labels are not its cure.
    temperature = held_out.best_temperature(predictions[0].log_probs)
    unseen_losses = _image_losses(held_out, predictions[0], temperature)
    seen_losses = _image_losses(seen, predictions[1], temperature)
    if not (len(unseen_losses) and len(seen_losses)):
        return
    raw, weights = predictions[0], held_out.known_weights(model.num_classes)
    share = _share(half_the_gap(unseen_losses, seen_losses), raw.total, weights)
    _set_width(model, held_out, raw, share, min(len(unseen_losses), len(seen_losses)))


@torch.no_grad()
def _depth_pixels(model: UncertaintyDepthEstimator, images: PackedImages) -> list[Tensor]:
    """For each image with a measured depth, 3×P: log depth's squared error, and its two variances."""
    results, head = [], model.decode_head
    for packed in images:
        (sample,) = model.test_step({key: [value] for key, value in packed.items()})
        truth, depth = sample.gt_depth_map.data, sample.pred_depth_map.data
        measured = (truth > head.min_depth) & (truth < head.max_depth)
        parts = (truth / depth).log(), sample.epistemic_std.data / depth, sample.aleatoric_std.data / depth
        if count := int(measured.sum()):
            results.append(torch.stack([part[measured][:: count // _DEPTH_PIXELS + 1] for part in parts]).square())
    return results


def set_depth_width(model: UncertaintyDepthEstimator, train: PackedImages, held_out: PackedImages) -> None:
    """The same gap, in the squared error of log depth. The model's width must be unset."""
    unseen, seen = _depth_pixels(model, held_out), _depth_pixels(model, train)
    if unseen and seen:
        gap = half_the_gap(*(torch.stack([pixels[0].mean() for pixels in images]) for images in (unseen, seen)))
        _, epistemic, aleatoric = torch.cat(unseen, dim=1)
        weights = torch.ones_like(epistemic)
        factor = fit_width(epistemic, aleatoric, weights, _share(gap, epistemic + aleatoric, weights))
        model.width.set_state(factor=torch.tensor(factor))
