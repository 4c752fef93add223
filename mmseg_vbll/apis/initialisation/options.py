"""`init`'s arguments as one object, checked before any data is read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import UNDRAWN
from mmseg_vbll.io.image_format import ImageFormat
from mmseg_vbll.labels.mask_file import ORIENTATIONS
from mmseg_vbll.layers.posterior import VARIANTS
from mmseg_vbll.models.windows import LEAST_SIDE

DEFAULT_VAL_SHARE = 0.2


def _check_choice(flag: str, value: str | None, choices: Collection[str]) -> None:
    if value is not None and value not in choices:
        raise ConfigError(f"{flag} {value} is unknown. Choose from {', '.join(choices)}.")


def _check_range(flag: str, value: float | None, above: int, below: int) -> None:
    if value is not None and not above < value < below:
        raise ConfigError(f"{flag} {value} is out of range. Choose a value above {above} and under {below}.")


@dataclass
class InitOptions:
    """Each field is the flag of that name, but `data` is one source.

    `image_format` is what the flags alone say about reading images.
    The defaults are for `teach` and `fit --add`, which read data as `init` does, and write no file of its.
    """

    data: Path
    out: Path | None = None
    overwrite: bool = False
    skip_bad: bool = False
    # The files
    images: str | None = None
    masks: str | None = None
    mask_suffix: str | None = None
    mask_orientation: str | None = None
    train_on: Sequence[str] = ()
    val_share: float = DEFAULT_VAL_SHARE
    seed: int = 0
    confirm: bool = False
    # The classes
    classes: Sequence[str] | None = None
    void: Sequence[object] | None = None
    background: str | None = None
    undrawn: str | None = None
    # The images' values
    value_range: Sequence[float] | None = None
    bands: Sequence[int] | None = None
    picture_bands: Sequence[int] | None = None
    no_data: float | None = None
    # The model and its training
    head: str = "het-vbll"
    backbone: str = "dinov2-small"
    weights: Path | None = None
    scale: float = 1.0
    crop: int | None = None
    steps: int | None = None
    hardware: str = "cpu"

    image_format: ImageFormat = field(init=False)

    def __post_init__(self) -> None:
        self.data, self.out = Path(self.data), None if self.out is None else Path(self.out)
        self.weights = None if self.weights is None else Path(self.weights)
        self.classes = [self.classes] if isinstance(self.classes, str) else self.classes
        self.void = [self.void] if isinstance(self.void, str | int) else self.void
        self.train_on = [self.train_on] if isinstance(self.train_on, str) else self.train_on
        self.hardware = self.hardware or ("gpu" if torch.cuda.is_available() else "cpu")

        if self.out and (self.out.suffix != ".py" or "." in self.out.stem):
            raise ConfigError(
                f"mmengine cannot read a config named {self.out.name}. End it in .py, with no other dot."
            )
        self.check_out_is_free()
        _check_choice("--head", self.head, VARIANTS)
        _check_choice("--mask-orientation", self.mask_orientation, ORIENTATIONS)
        _check_choice("--undrawn", self.undrawn, UNDRAWN)
        _check_choice("--hardware", self.hardware, ("cpu", "gpu"))
        _check_range("--val-share", self.val_share, 0, 1)
        _check_range("--scale", self.scale, 0, 16)
        _check_range("--crop", self.crop, LEAST_SIDE - 1, 2**14)
        _check_range("--steps", self.steps, 0, 10**9)
        _check_range("--seed", self.seed, -1, 2**31)
        self.image_format = ImageFormat(self.value_range, self.bands, no_data=self.no_data)

    def check_out_is_free(self) -> None:
        if self.out and self.out.exists() and not self.overwrite:
            raise DataError(f"{self.out} exists. Choose another name, or add --overwrite.")
