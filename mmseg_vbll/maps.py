"""The per-pixel maps that a model can give. Metrics, files, panels and the page loop over `MAPS`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from mmseg_vbll.errors import ConfigError


@dataclass(frozen=True)
class MapSpec:
    """How one map is named, scored and drawn.

    Attributes:
        name: its key in `maps/NAME.npz`, in metric names and in an ONNX graph.
        title: its caption.
        unit: the label of its colour bar.
        colours: the name of a matplotlib colour map.
        bottom: the low end of the colour scale. None takes it from the run's values.
        top: the high end, or a function of the number of classes. None takes it from the run's values.
        square_root: draw it on a square-root scale, which shows small values.
        low_is_uncertain: low values mark the doubtful pixels, as they do in `confidence`.
        in_panel: whether panels show it. The review page shows every map.
        field: its field on a SegDataSample, if that is not `name`.
    """

    name: str
    title: str
    unit: str = ""
    colours: str = "viridis"
    bottom: float | None = None
    top: float | Callable[[int], float] | None = None
    square_root: bool = False
    low_is_uncertain: bool = False
    in_panel: bool = True
    field: str = ""

    @property
    def sample_field(self) -> str:
        return self.field or self.name


#: Every known map by name, in the order in which they are shown.
MAPS: dict[str, MapSpec] = {}

# Arrays that are stored or shown beside the maps.
_RESERVED = ("image", "labels", "probs", "truth", "errors", "suspect", "valid")


def register_maps(*specs: MapSpec) -> None:
    """Add maps to `MAPS`. Defining a Scorer subclass calls this."""
    for spec in specs:
        if not spec.name.isidentifier() or spec.name in _RESERVED or MAPS.setdefault(spec.name, spec) != spec:
            raise ConfigError(f"The map name {spec.name!r} is taken, or is not an identifier. Choose another.")


def _max_entropy(classes: int) -> float:
    return math.log(max(classes, 2))


register_maps(
    MapSpec("total", "Total entropy", "nats", "magma", 0, _max_entropy, field="total_entropy"),
    MapSpec("aleatoric", "Aleatoric entropy", "nats", "magma", 0, _max_entropy, field="aleatoric_entropy"),
    MapSpec("epistemic", "Epistemic entropy", "nats", bottom=0, field="epistemic_entropy"),
    MapSpec(
        "confidence",
        "Confidence",
        "probability of the predicted class",
        "magma_r",
        0,
        1,
        low_is_uncertain=True,
        in_panel=False,
    ),
    MapSpec("novelty", "Novelty", "standard deviations of training pixels", "cividis", 0, 4),
    MapSpec("depth", "Depth", "the depth's unit", "turbo", 0, field="pred_depth_map"),
    MapSpec("aleatoric_std", "Aleatoric std", "the depth's unit", "magma", 0),
    MapSpec("epistemic_std", "Epistemic std", "the depth's unit", bottom=0),
)

#: How the epistemic maps are shown for a model whose width was never set.
RAW_MAPS = {
    "epistemic": replace(
        MAPS["epistemic"], title="Raw posterior (not to scale)", unit="nats (square-root scale)", square_root=True
    ),
    "epistemic_std": replace(MAPS["epistemic_std"], title="Raw posterior (not to scale)"),
}
