"""A segmentor that pools its own prediction with that of a second network."""

from collections.abc import Mapping
from typing import Any

from mmseg.registry import MODELS

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import Prediction, mix_predictions
from mmseg_vbll.functional.prediction import with_labels, with_temperature
from mmseg_vbll.models.segmentors.encoder_decoder import UncertaintyEncoderDecoder


@MODELS.register_module()
class SecondOpinionEncoderDecoder(UncertaintyEncoderDecoder):
    """Predicts with a mixture of two networks, whose disagreement adds to the raw epistemic entropy.

    Args:
        second_opinion: the settings of an UncertaintyEncoderDecoder, which gets this model's preprocessed
            input and has a `test_cfg` of its own.
        second_weight: its weight in the mixture.
        temperature: divides the mixture's log probabilities.
        keep_first_labels: predict the first network's labels. The entropies stay the mixture's.
        **kwargs: the arguments of UncertaintyEncoderDecoder, for the first network.
    """

    def __init__(
        self,
        second_opinion: Mapping[str, Any],
        second_weight: float = 0.5,
        keep_first_labels: bool = False,
        temperature: float = 1.0,
        **kwargs: Any,
    ) -> None:
        if not 0 < second_weight < 1:
            raise ConfigError(f"second_weight={second_weight} leaves one network out. Choose one between 0 and 1.")
        if not temperature > 0:
            raise ConfigError(f"temperature={temperature} cannot scale probabilities. Choose a value above 0.")
        super().__init__(**kwargs)
        self.temperature = temperature
        self.second_opinion = MODELS.build(dict(second_opinion))
        self.second_weight, self.keep_first_labels = second_weight, keep_first_labels

    def networks(self) -> list[UncertaintyEncoderDecoder]:
        return [self, self.second_opinion]

    def loss(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(
            "A model with a second opinion cannot be trained further. Train the first network's own config, "
            "and then run `mmseg-vbll fit --second-opinion` again."
        )

    def mix(self, *predictions: Prediction) -> Prediction:
        mixture = mix_predictions(predictions, [1 - self.second_weight, self.second_weight])
        mixture = mixture if self.temperature == 1 else with_temperature(mixture, self.temperature)
        return with_labels(mixture, predictions[0].labels) if self.keep_first_labels else mixture
