"""Write what a session has learned as an ordinary model, whose mean logits are the learner's own.

The first layer of VBLLDetailHead's decoder computes the learner's K logits z, and passes them on as max(z, 0) and
max(−z, 0). Further channels hold draws from the posterior, so that the head's φᵀSφ estimates the learner's
variance. The decoder of a starting model is kept beside those.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config
from torch.nn.functional import interpolate, one_hot

from mmseg_vbll.decisions.quality import background_of
from mmseg_vbll.errors import DataError
from mmseg_vbll.fitting.bayesian_config import fitting_loss
from mmseg_vbll.fitting.held_out import HeldOutSample, calibrate_unknown
from mmseg_vbll.fitting.initial_model import set_classes
from mmseg_vbll.fitting.last_layer import NOISE_VARIANCE
from mmseg_vbll.inference.loading import build_model
from mmseg_vbll.inference.model import LoadedModel
from mmseg_vbll.inference.resizing import scaled_size
from mmseg_vbll.layers.posterior import PRIOR_NAMES
from mmseg_vbll.models import PatchDistanceScorer, UncertaintyEncoderDecoder, VBLLDetailHead
from mmseg_vbll.models.segmentors.coarse_outputs import coarse_outputs
from mmseg_vbll.objects.settings import OBJECTS_KEY, learn_cleaning
from mmseg_vbll.teaching.encoder import Encoder
from mmseg_vbll.teaching.knowledge import Knowledge
from mmseg_vbll.teaching.learner import Learner

_LEAST_DRAWS, _CHANNEL_STEP = 48, 32
# The posterior's mode is about calibrated, and all of a Laplace variance would make it far too timid.
_VARIANCE_SHARE = 0.1
_NO_VARIANCE = 1e-8
# The scale of `unknown` is set on this many pixels of this many images, in this many groups.
_SCALE_IMAGES, _SCALE_PIXELS, _FOLDS = 16, 4096, 4


@torch.no_grad()
def set_head(head: VBLLDetailHead, learner: Learner, base: VBLLDetailHead | None) -> None:
    """Set the weights of a head of the variant 'het-vbll', with a diagonal covariance."""
    classes, widths, start = head.num_classes, learner.prior.widths, base.channels if base else 0
    draws, decoder, last = head.channels - start - 2 * classes, head.decoder, head.conv_seg.weight[:, :, 0, 0]
    for parameter in (*decoder.parameters(), *head.conv_seg.parameters()):
        parameter.zero_()
    (weight, bias), (deviations, deviation_bias) = learner.linear_layer(), learner.deviations(draws)
    weight = torch.cat([weight[:, : widths.features], -weight[:, : widths.features], deviations])
    decoder.from_filters.weight[start:], decoder.from_tokens.weight[start:] = weight.split(head.in_channels, dim=1)
    decoder.from_tokens.bias[start:] = torch.cat([bias, -bias, deviation_bias])
    decoder.hidden.weight[start:, start:] = torch.eye(head.channels - start)
    last[:, start : start + 2 * classes] = torch.cat([torch.eye(classes), -torch.eye(classes)], dim=1)
    if base:
        for new, old in zip(decoder.parameters(), base.decoder.parameters(), strict=True):
            new[tuple(map(slice, old.shape))] = old
        for new, old in zip(head.conv_seg.parameters(), base.conv_seg.parameters(), strict=True):
            new[tuple(map(slice, old.shape))] = old - old.mean(0)

    # The ReLU keeps half of each draw's square, on average.
    variances = torch.full((head.channels + 1,), _NO_VARIANCE)
    variances[-draws - 1 : -1] = 2 * _VARIANCE_SHARE / draws
    posterior = head.posterior
    posterior.get_parameter("weights.covariance.log_std")[:] = variances.log() / 2
    posterior.get_parameter("noise.weights.covariance.log_std").fill_(math.log(_NO_VARIANCE) / 2)
    posterior.get_parameter("noise.mean")[:, -1] = math.log(NOISE_VARIANCE)


def _fit_patch_distances(
    model: UncertaintyEncoderDecoder, knowledge: Knowledge, without: Sequence[int] = ()
) -> None:
    """Learn from the labelled pixels, `without` those of some parts unless that leaves none."""
    widths, examples = knowledge.learner.prior.widths, knowledge.examples
    kept = ~torch.isin(examples.parts, torch.tensor(without, dtype=torch.long))
    kept |= not (kept.any() or widths.base)
    rows, labels = examples.rows[kept], examples.labels[kept]
    bank = torch.cat([widths.unit_tokens(rows), knowledge.base_bank])
    if widths.base:
        # The starting model's classes may have no labels here, so its predictions stand in for them.
        predicted = knowledge.learner.logits(knowledge.typical).argmax(1)
        rows, labels = torch.cat([rows, knowledge.typical]), torch.cat([labels, predicted])
    for scorer in model.scorers.values():
        if isinstance(scorer, PatchDistanceScorer):
            scorer.fit(rows[:, widths.filters : widths.features], one_hot(labels, model.num_classes).float())
            if len(knowledge.base_bank):
                scorer.set_state(bank=bank)


@torch.no_grad()
def _fit_unknown(model: UncertaintyEncoderDecoder, encoder: Encoder, knowledge: Knowledge) -> None:
    """Set the scale of `unknown` on some images, each of which is compared only with the labels of others.

    As with any masks of strokes, all their pixels count as of known classes.
    """
    stacks, random = [], np.random.default_rng(0)
    parts = list(dict.fromkeys(encoder.candidates(_SCALE_PIXELS, random)[1][:, 0].tolist()))[:_SCALE_IMAGES]
    for fold in filter(None, (parts[start::_FOLDS] for start in range(_FOLDS))):
        _fit_patch_distances(model, knowledge, without=fold)
        for index in fold:
            with suppress(DataError):
                features = encoder.features(index)
                stack, channels = coarse_outputs(model.decode_head, model.ready_scorers(), features.levels[:2])
                stacks.append(replace(features, levels=[stack]).at(features.random_pixels(_SCALE_PIXELS, random)))
    if stacks:
        images = torch.cat([torch.full((len(rows),), index) for index, rows in enumerate(stacks)])
        outputs: Any = [channels.split(torch.cat(stacks))]
        void, ones = torch.full_like(images, model.num_classes), torch.ones(len(images))
        calibrate_unknown(model, HeldOutSample(outputs, void, ones, images, ones.bool()))
    _fit_patch_distances(model, knowledge)


def _background(start: LoadedModel, knowledge: Knowledge, names: Sequence[str]) -> int | None:
    """The class that Dice leaves out: the starting model's, the one of that name, or the larger of two."""
    if knowledge.learner.prior.widths.base:
        return start.dataset_meta.get("background", background_of(start.classes))
    larger = int(knowledge.learner.logits(knowledge.typical).argmax(1).mode().values)
    return background_of(names, zero=larger)


def _object_cleaning(start: LoadedModel, encoder: Encoder, knowledge: Knowledge, classes: int) -> dict[str, Any]:
    """Strokes show no whole object, so it is learned from the predictions that the user has been correcting."""

    def predictions() -> Iterator[np.ndarray]:
        for index in knowledge.examples.parts.unique()[:_SCALE_IMAGES].tolist():
            with suppress(DataError):
                features, part = encoder.features(index), encoder.images.parts[index]
                size = scaled_size(features.size, start.scaling.of(encoder.images.root / part.file))
                labels = interpolate(knowledge.logits(features), size, mode="bilinear")[0].max(0).indices.numpy()
                valid = np.ones((1, 1)) if features.valid is None else features.valid
                valid = cv2.resize(valid.astype(np.uint8), size[::-1], interpolation=cv2.INTER_NEAREST)
                yield np.where(valid, labels, classes)

    learned = learn_cleaning(predictions(), classes, predicted=True)
    learned["classes"] |= start.meta.get(OBJECTS_KEY, {}).get("classes", {})
    return learned


def taught_model(
    start: LoadedModel, encoder: Encoder, knowledge: Knowledge, classes: dict[str, Any]
) -> tuple[Config, dict[str, Any]]:
    """Return the config and the checkpoint. The model has no width, so its epistemic map is marked as raw.

    Args:
        start: the model that the session began with, whose backbone is kept.
        encoder: the session's.
        knowledge: what to write.
        classes: their names as `classes`, and their `palette`.
    """
    cfg, base = copy.deepcopy(start.cfg), start.model.decode_head if encoder.widths.base else None
    set_classes(cfg, classes["classes"], classes["palette"])
    dataset_meta = classes | dict(background=_background(start, knowledge, classes["classes"]))
    cfg.train_dataloader.dataset.metainfo.background = dataset_meta["background"]
    head, own_channels = cfg.model.decode_head, 2 * len(classes["classes"]) + _LEAST_DRAWS
    for name in (*PRIOR_NAMES, "covariance", "rank"):
        head.pop(name, None)
    channels = (base.channels if base else 0) + _CHANNEL_STEP * math.ceil(own_channels / _CHANNEL_STEP)
    head.update(channels=channels, variant="het-vbll", loss_decode=fitting_loss("het-vbll"))
    cfg.model.keep_labels = True
    # What the page shows whole, `predict` must take whole too.
    window = tuple(encoder.images.window)
    cfg.model.test_cfg.update(crop_size=window, stride=tuple(side * 3 // 4 for side in window))

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = build_model(cfg)
        model.backbone.load_state_dict(start.model.backbone.state_dict())
        set_head(model.decode_head, knowledge.learner, copy.deepcopy(base).cpu() if base else None)
        _fit_unknown(model, encoder, knowledge)
    meta = dict(start.meta) | dict(dataset_meta=dataset_meta)
    meta[OBJECTS_KEY] = _object_cleaning(start, encoder, knowledge, model.num_classes)
    return cfg, dict(meta=meta, state_dict=model.state_dict())
