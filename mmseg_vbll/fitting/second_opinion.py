"""Add a frozen network to a Bayesian model, and choose how much each counts."""

from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.datasets.settings import testing_steps
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.bayesian_config import fitting_loss
from mmseg_vbll.fitting.held_out import HeldOutSample
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.fitting.size_search import Scores, score
from mmseg_vbll.functional import Prediction, predict
from mmseg_vbll.inference.pipeline import ImagePipeline
from mmseg_vbll.models import SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder
from mmseg_vbll.models.frozen_settings import frozen_model_settings

# Neither network is ever left out: their disagreement is what finds errors on unlike images.
_WEIGHTS = [step / 20 for step in range(1, 20)]
# For a second opinion that only hurts. A weight of w adds at most about w to the NLL.
_SMALL_WEIGHTS = [1e-5, 1e-3, 0.01]


def second_opinion_settings(
    cfg: Config, first: UncertaintyEncoderDecoder, source: str, images: LabelledImages, variant: str
) -> dict[str, Any]:
    """The settings of a frozen network that takes the first network's preprocessed input."""
    if any("Normalize" in str(step["type"]) for step in testing_steps(cfg)):
        raise ConfigError(
            f"{cfg.filename} normalises images in its test pipeline, where a second opinion cannot undo it. "
            "Move the mean and std to model.data_preprocessor."
        )
    shapes = [packed["inputs"].shape for packed in images.spread(16)]
    image_format = ImagePipeline(cfg).image_format
    if shapes[0][0] != (len(image_format.mean) or 3):
        raise ConfigError(
            f"{cfg.filename} loads {shapes[0][0]} channels, and a second opinion takes three colours, "
            "or the bands that LoadScaledImage standardises."
        )
    settings = frozen_model_settings(source, [shape[1:] for shape in shapes], first.num_classes, image_format)
    preprocessor = first.data_preprocessor
    mean, std = getattr(preprocessor, "mean", torch.zeros(1)), getattr(preprocessor, "std", torch.ones(1))
    if not image_format.mean:
        settings["backbone"].update(
            input_mean=[round(value, 5) for value in mean.flatten().expand(3).tolist()],
            input_std=[round(value, 5) for value in std.flatten().expand(3).tolist()],
            # mmseg loads BGR.
            input_is_rgb=bool(getattr(preprocessor, "channel_conversion", False)),
        )
    settings["decode_head"].update(variant=variant, loss_decode=fitting_loss(variant))
    return dict(type="UncertaintyEncoderDecoder", **settings)


def choose_weight(
    model: SecondOpinionEncoderDecoder, sample: HeldOutSample, search: bool
) -> tuple[Scores, Scores]:
    """Set the weight: 0.5, or with `search` that of the lowest NLL, and less if the mixture would be worse.

    Returns the first network's scores and the mixture's.
    """
    first = predict(sample.outputs[0][0], model.estimator, model.keep_labels)
    second = predict(sample.outputs[1][0], model.estimator)
    (own, labels, areas), (other, _, _) = sample.labelled(first.log_probs), sample.labelled(second.log_probs)
    own, other = (each.gather(1, labels[:, None])[:, 0].exp() for each in (own, other))

    def nll(weight: float) -> float:
        return -float(areas @ torch.lerp(own, other, weight).clamp(min=1e-30).log())

    def scores(prediction: Prediction) -> Scores:
        return score(*sample.labelled(prediction.log_probs))

    wanted = min(_WEIGHTS, key=nll) if search else 0.5
    harmless = [weight for weight in _SMALL_WEIGHTS + _WEIGHTS if weight <= wanted and nll(weight) <= nll(0)]
    model.second_weight = max(harmless, default=_SMALL_WEIGHTS[0])
    before = scores(first)
    model.keep_first_labels |= scores(model.mix(first, second)).loses_miou(before)
    return before, scores(model.mix(first, second))
