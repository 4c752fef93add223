"""Add a frozen network to a Bayesian model, and choose how much each counts."""

from typing import Any

import torch
from mmengine import Config

from mmseg_vbll.apis.fitting.bayesian_config import fitting_loss
from mmseg_vbll.apis.fitting.labelled_images import LabelledImages
from mmseg_vbll.apis.fitting.size_search import Scores, score
from mmseg_vbll.datasets.settings import testing_steps
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import predict
from mmseg_vbll.loading.pipeline import ImagePipeline
from mmseg_vbll.models import SecondOpinionEncoderDecoder, UncertaintyEncoderDecoder
from mmseg_vbll.models.frozen_settings import frozen_model_settings
from mmseg_vbll.models.segmentors.held_out import HeldOutSample

# Neither network is ever left out: their disagreement is what finds errors on unlike images.
_WEIGHTS = [step / 20 for step in range(1, 20)]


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
    """With `search`, set the weight with the lowest NLL. Returns the first network's scores and the mixture's."""
    first = predict(sample.outputs[0][0], model.estimator, model.keep_labels)
    second = predict(sample.outputs[1][0], model.estimator)
    if search:
        (own, labels, areas), (other, _, _) = sample.labelled(first.log_probs), sample.labelled(second.log_probs)
        own, other = (each.gather(1, labels[:, None])[:, 0].exp() for each in (own, other))
        model.second_weight = max(
            _WEIGHTS,
            key=lambda weight: float(areas @ torch.lerp(own, other, weight).clamp(min=1e-30).log()),
        )
    before, after = (score(*sample.labelled(each.log_probs)) for each in (first, model.mix(first, second)))
    return before, after
