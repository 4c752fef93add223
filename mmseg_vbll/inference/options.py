"""The options that `predict`, `Inferencer` and `export` share."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mmseg_vbll.errors import ConfigError


@dataclass
class PredictOptions:
    """How images are read and given to the network.

    Attributes:
        maps: optional maps to add, such as 'max_logit'.
        scale: resize each side by this before the network. By default a georeferenced image is resampled to the
            training images' pixel size, and any other is refused if it is far larger or smaller than they were.
        native_size: skip the test pipeline's resizing, and slide windows over each image.
        whole_image: keep an image whole even if it is far larger than the training size.
        value_range: black and white in images of more than 8 bits, in place of the config's.
        bands: the images' bands that stand for the model's, counted from 1.
        picture_bands: the three bands that panels and the page show.
        no_data: the value that marks missing pixels, in place of each file's own.
        bfloat16: run the network in bfloat16.
        compiled: use `torch.compile`.
        objects: the classes whose objects to find, which may include 'unknown'. True, or none, stands for all but
            the background.
        smoothing: for those, in place of what was learned: how many pixels their probability is blurred by.
        least_size: likewise, the fewest pixels of an object.
        fill_holes: likewise, the most pixels of a hole that is filled.
        split: likewise, whether touching objects are split.
    """

    maps: Collection[str] = ()
    scale: float | None = None
    native_size: bool = False
    whole_image: bool = False
    value_range: Sequence[float] | None = None
    bands: Sequence[int] | None = None
    picture_bands: Sequence[int] | None = None
    no_data: float | None = None
    bfloat16: bool = False
    compiled: bool = False
    objects: Sequence[str] | bool | None = None
    smoothing: float | None = None
    least_size: int | None = None
    fill_holes: int | None = None
    split: bool | None = None

    def __post_init__(self) -> None:
        self.maps = (self.maps,) if isinstance(self.maps, str) else tuple(self.maps)
        self.bands = self.bands and list(self.bands)
        self.picture_bands = self.picture_bands and list(self.picture_bands)
        if self.objects is None or isinstance(self.objects, bool):
            self.objects = [] if self.objects else None
        else:
            self.objects = [self.objects] if isinstance(self.objects, str) else list(map(str, self.objects))
        if self.objects is None and (given := self.cleaning()):
            raise ConfigError(f"--{next(iter(given)).replace('_', '-')} is a setting of objects. Add --objects.")

    def cleaning(self) -> dict[str, Any]:
        """The given ones that change how objects are cleaned."""
        names = ("smoothing", "least_size", "fill_holes", "split")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults. A new option thus leaves the hashes of stored runs as they are."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}

    def reading(self) -> dict[str, Any]:
        """The given ones that change the config's ImageFormat."""
        names = ("value_range", "bands", "picture_bands", "no_data")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}
