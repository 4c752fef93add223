"""Add a frozen network to a Bayesian model as a second opinion, and choose its weight in the mixture."""

import copy
from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.datasets.settings import testing_steps
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.bayesian_config import fitting_loss
from mmseg_vbll.fitting.frozen_network import fit_frozen_network
from mmseg_vbll.fitting.held_out import HeldOutSample
from mmseg_vbll.fitting.initial_model import FitOptions
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.model_selection import Scores
from mmseg_vbll.functional import predict
from mmseg_vbll.inference.loading import build_model
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.models import SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder
from mmseg_vbll.models.backbones.frozen import frozen_model_settings

# Neither network is ever left out: their disagreement is what finds errors under distribution shift.
_WEIGHTS = [step / 20 for step in range(1, 20)]
# For a second opinion that only hurts. A weight of w adds at most about w to the NLL.
_SMALL_WEIGHTS = [1e-5, 1e-3, 0.01]


def second_opinion_settings(
    cfg: Config, model: UncertaintyEncoderDecoder, images: LabelledImages, options: FitOptions
) -> dict[str, Any]:
    """Return the settings of a frozen network that takes the input of `model`, as its preprocessor leaves it."""
    if any("Normalize" in str(step["type"]) for step in testing_steps(cfg)):
        raise ConfigError(
            f"{cfg.filename} normalises images in its test pipeline, where a second opinion cannot undo it. "
            "Move the mean and std to model.data_preprocessor."
        )
    shapes = [packed["inputs"].shape for packed in images.subset(16)]
    image_format = ImagePipeline(cfg).image_format
    if shapes[0][0] != (len(image_format.mean) or 3):
        raise ConfigError(
            f"{cfg.filename} loads {shapes[0][0]} channels, and a second opinion takes three colours, "
            "or the bands that LoadScaledImage standardises."
        )
    sizes = [shape[1:] for shape in shapes]
    settings = frozen_model_settings(str(options.second_opinion), sizes, model.num_classes, image_format)
    preprocessor = model.data_preprocessor
    mean, std = getattr(preprocessor, "mean", torch.zeros(1)), getattr(preprocessor, "std", torch.ones(1))
    if not image_format.mean:
        settings["backbone"].update(
            input_mean=[round(value, 5) for value in mean.flatten().expand(3).tolist()],
            input_std=[round(value, 5) for value in std.flatten().expand(3).tolist()],
            # mmseg loads BGR.
            input_is_rgb=bool(getattr(preprocessor, "channel_conversion", False)),
        )
    settings["decode_head"].update(variant=options.variant, loss_decode=fitting_loss(options.variant))
    return dict(type="UncertaintyEncoderDecoder", **settings)


def add_second_opinion(
    cfg: Config,
    trained: UncertaintyEncoderDecoder,
    settings: dict[str, Any],
    train: LabelledImages,
    keep_labels: bool,
) -> SecondOpinionEncoderDecoder:
    """Add the frozen network to the config, fit it, and return the model that pools it with `trained`."""
    cfg.model.update(type="SecondOpinionEncoderDecoder", second_opinion=settings, keep_first_labels=keep_labels)
    model = build_model(copy.deepcopy(cfg))
    model.second_opinion.backbone.init_weights()
    model.load_state_dict(model.state_dict() | trained.state_dict())
    model.to(trained.decode_head.conv_seg.weight.device)
    selection, _ = fit_frozen_network(model, model.second_opinion, train)
    cfg.model.second_opinion.decode_head.effective_pixels = selection.effective_pixels
    # The fitted checkpoint will hold these weights.
    del cfg.model.second_opinion.backbone["source"]
    return model


def choose_weight(
    cfg: Config, model: SecondOpinionEncoderDecoder, sample: HeldOutSample, search: bool
) -> tuple[Scores, Scores]:
    """Set the weight and temperature, in the config too. Returns the first network's scores and the mixture's.

    The weight is 0.5, or with `search` that of the lowest NLL. It is lowered if the mixture would be worse.
    """
    first = predict(sample.outputs[0][0], model.estimator, model.keep_labels)
    second = predict(sample.outputs[1][0], model.estimator)
    (first_losses, weights), (second_losses, _) = (sample.losses(each.log_probs) for each in (first, second))

    def nll(weight: float) -> float:
        return -float(weights @ torch.lerp((-first_losses).exp(), (-second_losses).exp(), weight).log())

    wanted = min(_WEIGHTS, key=nll) if search else 0.5
    harmless = [weight for weight in _SMALL_WEIGHTS + _WEIGHTS if weight <= wanted and nll(weight) <= nll(0)]
    model.second_weight = max(harmless, default=_SMALL_WEIGHTS[0])
    if search:
        # A mixture of two calibrated networks is less sure than it could be.
        model.temperature = sample.best_temperature(model.mix(first, second).log_probs)
    before = sample.score(first)
    model.keep_first_labels |= sample.score(model.mix(first, second)).loses_miou(before)
    cfg.model.update(
        second_weight=model.second_weight, keep_first_labels=model.keep_first_labels, temperature=model.temperature
    )
    return before, sample.score(model.mix(first, second))
