"""Write a config for folders of images and masks, or for labelling tools' exports."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from PIL import Image

from mmseg_vbll.apis.initialisation.backbones import choose_backbone
from mmseg_vbll.apis.initialisation.bands import choose_image_format
from mmseg_vbll.apis.initialisation.config import Plan
from mmseg_vbll.apis.initialisation.contact_sheet import draw_contact_sheet
from mmseg_vbll.apis.initialisation.joining import join_sources
from mmseg_vbll.apis.initialisation.options import DEFAULT_VAL_SHARE, InitOptions
from mmseg_vbll.apis.initialisation.sources import Source, as_paths, read_source
from mmseg_vbll.apis.initialisation.splitting import SPLITS
from mmseg_vbll.datasets.checks import SplitReport
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.io.listing import CONTACT_SHEET


@dataclass(frozen=True)
class InitResult:
    """What `init` wrote.

    Attributes:
        config: the config.
        checkpoint: where `train` will leave the last checkpoint.
        decisions: a sentence for each choice, by subject, such as "classes".
        splits: each split's class frequencies and warnings.
        frozen: whether the backbone is frozen, so that `fit` takes the place of `train`.
        contact_sheet: a picture of a few training images with their masks.
    """

    config: Path
    checkpoint: Path
    decisions: dict[str, str]
    splits: list[SplitReport]
    frozen: bool = False
    contact_sheet: Path | None = None


def _save(source: str, sheet: Image.Image, out: Path, options: InitOptions) -> Path:
    """Write the config and its contact sheet, and return the sheet's path. No other config's sheet stays there."""
    sheet_path, lock = out.with_name(out.stem + CONTACT_SHEET), out.with_name(f".{out.name}.lock")
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        # Another `init` may have taken the name while this one read the data.
        options.check_out_is_free()
        with atomic_write(sheet_path) as file:
            sheet.save(file, "JPEG", quality=90, subsampling=0)
            file.flush()
            with atomic_write(out) as config:
                config.write(source.encode(errors="backslashreplace"))
                config.flush()
                sheet_path.unlink(missing_ok=True)
    with suppress(OSError):
        lock.unlink()
    return sheet_path


def init(
    data: str | Path | Sequence[str | Path],
    out: str | Path,
    *,
    classes: Sequence[str] | None = None,
    void: Sequence[object] | None = None,
    head: str = "het-vbll",
    backbone: str = "mit-b0",
    weights: str | Path | None = None,
    images: str | None = None,
    masks: str | None = None,
    mask_suffix: str | None = None,
    mask_orientation: str | None = None,
    value_range: Sequence[float] | None = None,
    bands: Sequence[int] | None = None,
    picture_bands: Sequence[int] | None = None,
    no_data: float | None = None,
    val_share: float = DEFAULT_VAL_SHARE,
    seed: int = 0,
    scale: float = 1.0,
    crop: int | None = None,
    steps: int | None = None,
    hardware: str | None = None,
    overwrite: bool = False,
    skip_bad: bool = False,
    background: str | None = None,
    train_on: Sequence[str] = (),
    undrawn: str | None = None,
    confirm: bool = False,
) -> InitResult:
    """Write a config for one or more folders or exports, which are only read. The arguments are `init`'s flags."""
    arguments = dict(locals())
    paths = as_paths(data, "DATA")
    arguments["data"] = paths[0]
    return _write_config(paths, Path(out), InitOptions(**arguments))


def _write_config(paths: list[Path], out: Path, options: InitOptions) -> InitResult:
    backbone = choose_backbone(options)
    sources: list[Source] = []
    for path in paths:
        sources.append(read_source(replace(options, data=path), sources, alone=len(paths) == 1))
    data = join_sources(sources, options, exact=bool(backbone.frozen_source))

    train = data.scanned("train")
    image_format = choose_image_format(data.scanned(*SPLITS), train, options)
    reports, spec = data.check(image_format)
    plan = Plan(
        options, data.metainfo, data.datasets(), [stats.size or () for stats in train], image_format, backbone
    )
    sheet = _save(plan.config_source(), draw_contact_sheet(train, spec, image_format), out, options)
    checkpoint = Path("work_dirs", out.stem, f"iter_{plan.steps}.pth")
    return InitResult(out, checkpoint, data.summary | plan.summary(), reports, bool(backbone.frozen_source), sheet)
