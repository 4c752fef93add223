"""The base class of scorers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mmseg.registry import MODELS
from torch import Tensor, nn

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import LogitDistribution, Prediction
from mmseg_vbll.maps import MapSpec, register_maps

#: Tensors by name, each with one value for a pixel: N×H×W.
Maps = dict[str, Tensor]


class Scorer(nn.Module):
    """Computes named maps. Set `maps`, and override the methods whose inputs you need.

    The three methods run in order, and each returns maps to add or to replace. What the first two return is
    resampled bilinearly to the image's pixels. A name that is not in `maps` is dropped at the end.
    """

    maps: ClassVar[tuple[MapSpec, ...]] = ()
    #: Set this if `score_window` and `score_pixels` read only the `mean` of their logits. It is faster.
    mean_only: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        register_maps(*cls.maps)

    def is_ready(self, head: Any) -> bool:
        """False leaves the scorer out, as when it has not been fitted."""
        return True

    def score_features(self, head: Any, features: Tensor, logits: LogitDistribution) -> Maps:
        """From the last layer's N×C×h×w input and its output. It gets some rows at a time."""
        return {}

    def score_window(self, head: Any, levels: Sequence[Tensor], logits: LogitDistribution, maps: Maps) -> Maps:
        """From whole windows: the backbone's outputs, and the logits and `maps` so far. Return that h×w."""
        return {}

    def score_pixels(self, logits: LogitDistribution, prediction: Prediction, maps: Maps) -> Maps:
        """From values at the image's own pixels. It gets some rows at a time, in any arrangement."""
        return {}


def build_scorer_for(name: str) -> Scorer:
    """The registered scorer that gives this map, with its default settings."""
    kinds = [kind for kind in MODELS.module_dict.values() if isinstance(kind, type) and issubclass(kind, Scorer)]
    by_name = {spec.name: kind for kind in kinds for spec in kind.maps}
    if name not in by_name:
        raise ConfigError(f"No scorer gives a map named {name!r}. Choose from {', '.join(by_name)}.")
    return by_name[name]()
