"""What describes a run: its classes, outputs, settings and model, as run.json stores them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmseg_vbll.decisions import HeldOut, background_of
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.io.listing import FORMAT
from mmseg_vbll.io.versioned import VersionedJson
from mmseg_vbll.objects.settings import ObjectSpec
from mmseg_vbll.runs.block import no_data_label

#: Version 2 adds GeoTIFFs and pixels with no data. A run with neither is still written as version 1.
RUN_JSON = VersionedJson(FORMAT, 2, "a run's description")
#: The outputs that a user chooses from, with the suffixes of each image's files.
OUTPUTS = dict(labels=(".png",), maps=(".npz",), panels=(".png",), review=(".js", ".jpg"))


@dataclass(frozen=True)
class RunSpec:
    """All that is known of a run before its first image.

    Attributes:
        classes: the class names; none for depth.
        palette: their RGB colours.
        background: the index of the class that Dice leaves out.
        background_is_stated: whether the model states that, or it is a guess.
        outputs: which of `OUTPUTS` to write.
        probs: whether the maps include the K×H×W probabilities.
        label_values: the number or RGB colour to save for each class, in place of its index.
        settings: the command and its options, for the record.
        model: the hash that rules and marks are tied to.
        fingerprint: equal only for runs that may continue each other. With None, a run cannot be continued.
        image_format: how the images are read.
        masks: what mask values mean, from `MaskSpec.as_stored`. None if the config does not say, and empty if
            that is not recorded.
        raw_posterior: whether the model's width was never set, so that its epistemic map is not to scale.
        held_out: what the model's held-out images were like. It is not stored.
        objects: which objects to find, if any.
    """

    classes: Sequence[str]
    palette: Sequence[Sequence[int]]
    background: int | None = None
    background_is_stated: bool = False
    outputs: Collection[str] = tuple(OUTPUTS)
    probs: bool = False
    label_values: Sequence[Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    model: str | None = None
    fingerprint: str | None = None
    image_format: ImageFormat = field(default_factory=ImageFormat)
    masks: Mapping[str, Any] | None = field(default_factory=dict)
    raw_posterior: bool = True
    held_out: HeldOut = field(default_factory=HeldOut)
    objects: ObjectSpec | None = None

    def __post_init__(self) -> None:
        for name in self.outputs:
            if name not in OUTPUTS:
                raise ConfigError(f"{name!r} is not an output. Choose from {', '.join(OUTPUTS)}.")
        if self.probs and "maps" not in self.outputs:
            raise ConfigError("The probabilities are stored with the maps. Write the maps too, or leave them out.")
        # In the order of OUTPUTS, and with no labels for depth.
        outputs = [name for name in OUTPUTS if name in self.outputs and (self.classes or name != "labels")]
        object.__setattr__(self, "outputs", outputs)

    @classmethod
    def of(cls, meta: Mapping[str, Any], zero: int | None = None, **fields: Any) -> "RunSpec":
        """Take the classes, the palette and the background from mmseg's `dataset_meta`, which is empty for depth.

        `zero` is the class that had the mask value 0 in training, for a model that states no background.
        """
        classes = [str(name) for name in meta.get("classes") or ()]
        palette = [[int(value) for value in colour] for colour in meta.get("palette") or ()]
        background = meta.get("background", background_of(classes, zero))
        return cls(classes, palette, background, "background" in meta, **fields)

    @property
    def scored(self) -> tuple[str, ...]:
        """The classes that Dice is the mean over."""
        return tuple(name for index, name in enumerate(self.classes) if index != self.background)

    @property
    def draws(self) -> bool:
        """Whether the outputs need each image's picture."""
        return "panels" in self.outputs or "review" in self.outputs

    @property
    def needs_grid(self) -> bool:
        """Whether they need a georeferenced image's grid."""
        return "labels" in self.outputs or "maps" in self.outputs or self.objects is not None

    @property
    def object_names(self) -> dict[int, str]:
        """The name of each label whose objects the run has."""
        return self.objects.names if self.objects else {}

    @property
    def geotiff_values(self) -> Sequence[Any]:
        """Each class's number in a GeoTIFF of labels, which has one band and so cannot hold colours."""
        values = self.label_values
        return values if values is not None and np.ndim(values) == 1 else range(len(self.classes))

    @property
    def no_data_value(self) -> Any:
        """What a PNG of labels holds where there is no data: a number or, among colours, a grey."""
        if self.label_values is None:
            return no_data_label(len(self.classes))
        values = np.array(self.label_values)
        free = (value for value in (*range(255, -1, -1), 65535) if value not in values)
        return np.broadcast_to(next(free), values.shape[1:]).tolist()

    def as_stored(self) -> dict[str, Any]:
        """Its entries in run.json."""
        stored: dict[str, Any] = dict(
            fingerprint=self.fingerprint,
            settings=dict(self.settings, outputs=self.outputs, probs=self.probs),
            classes=self.classes,
            palette=self.palette,
            background=self.background,
            background_is_stated=self.background_is_stated,
            raw_posterior=self.raw_posterior,
            label_values=self.label_values or list(range(len(self.classes))),
            image_format=dataclasses.asdict(self.image_format),
        )
        if self.model:
            stored["model"] = self.model
        if self.objects:
            stored["objects"] = self.objects.as_stored()
        if self.masks != {}:
            stored["masks"] = self.masks
        return stored

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "RunSpec":
        """The inverse of `as_stored`. Other entries are ignored."""
        fields = {known.name: stored[known.name] for known in dataclasses.fields(cls) if known.name in stored}
        fields |= {name: stored["settings"][name] for name in ("outputs", "probs")}
        fields["image_format"] = ImageFormat(**stored.get("image_format", {}))
        if "objects" in stored:
            fields["objects"] = ObjectSpec.from_stored(stored["objects"], stored["classes"])
        return cls(**fields)
