"""All that reading `--labels` needs of a model. A run stores it, so that `decide` can do without the model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmseg_vbll.apis.prediction.mask_naming import MaskNaming
from mmseg_vbll.datasets.provenance import label_changes
from mmseg_vbll.files.masks import MaskEncoding, as_value
from mmseg_vbll.loading.mask_format import MaskFormat
from mmseg_vbll.loading.model import LoadedModel


@dataclass(frozen=True)
class LabelFormat:
    """`changes` are warnings for masks that are read by value."""

    classes: list[str]
    palette: list[list[int]]
    masks: MaskFormat
    naming: MaskNaming
    changes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, model: LoadedModel) -> "LabelFormat":
        masks = model.masks
        changes = [] if masks.export_names else label_changes(model.meta, masks.encoding)
        return cls(model.data.classes, model.data.palette, masks, MaskNaming.of(model.cfg), changes)

    @classmethod
    def of_run(cls, run: Mapping[str, Any]) -> "LabelFormat":
        """From the content of run.json."""
        classes, palette, stored = run["classes"], run["palette"], run.get("masks")
        if not stored:
            warning = "The run does not say what its config's mask values mean, so they are read as class indices."
            return cls(classes, palette, MaskFormat.indices(len(classes)), MaskNaming({}, ""), [warning])
        own = stored["format"]
        labels = {as_value(value): label for value, label in own["encoding"]["labels"]}
        masks = MaskFormat(**own | dict(encoding=MaskEncoding(**own["encoding"] | dict(labels=labels))))
        return cls(classes, palette, masks, MaskNaming(**stored["naming"]), stored["changes"])


def stored_label_format(model: LoadedModel) -> dict[str, Any] | None:
    """The entry `masks` of run.json."""
    try:
        own = LabelFormat.of(model)
    except Exception:  # A user's dataset class can fail in any way, and predicting does not need it.
        return None
    masks = dataclasses.asdict(own.masks)
    masks["encoding"] |= dict(labels=list(own.masks.encoding.labels.items()), palette=[])
    return dict(format=masks, naming=dataclasses.asdict(own.naming), changes=own.changes)
