"""What `teach` needs of `init`: a config for images that have no labels yet, and the classes of some masks."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from mmseg_vbll.apis.initialisation.backbones import choose_backbone
from mmseg_vbll.apis.initialisation.background import choose_background
from mmseg_vbll.apis.initialisation.bands import choose_image_format
from mmseg_vbll.apis.initialisation.classes import ClassFlags, find_classes
from mmseg_vbll.apis.initialisation.config import Plan
from mmseg_vbll.apis.initialisation.exports import Classes, export_classes
from mmseg_vbll.apis.initialisation.options import InitOptions
from mmseg_vbll.apis.initialisation.reading import ANY_VALUES, scan
from mmseg_vbll.datasets.joined import join_parts, parts_of
from mmseg_vbll.datasets.scan import PairStats
from mmseg_vbll.errors import ConfigError, DataError, refuse
from mmseg_vbll.fitting.bayesian_config import copy_for_new_run
from mmseg_vbll.io.annotations import ShapeAnnotation
from mmseg_vbll.io.band_summary import summarise_bands
from mmseg_vbll.io.decoded_image import DecodedImage
from mmseg_vbll.io.decoding import decode, wrap_decode_errors
from mmseg_vbll.io.geotiff import open_raster
from mmseg_vbll.io.listing import Pair, pair_by_path_ending
from mmseg_vbll.io.scene import SceneFile
from mmseg_vbll.labels import MaskSpec, annotations_at
from mmseg_vbll.labels.label_set import pair_with_annotations

# The most images, and pixels in all, that the size and the bands' statistics are taken from.
_MEASURED_IMAGES, _MEASURED_PIXELS = 32, 2**26
# A TIFF with more pixels is measured at every n-th.
_SCENE_PIXELS = 2**22


def _pixels_of(path: Path) -> tuple[DecodedImage, tuple[int, ...]]:
    """Return an image, or a sample of a large one, and its whole size."""
    scene = SceneFile.at(path)
    if not scene or (step := math.ceil(math.sqrt(math.prod(scene.size) / _SCENE_PIXELS))) == 1:
        return (image := decode(path)), image.values.shape[:2]
    with wrap_decode_errors(path), open_raster(path, driver="GTiff") as file:
        shape = [math.ceil(side / step) for side in scene.size]
        values, alpha = file.read(out_shape=(file.count, *shape)).transpose(1, 2, 0), None
    if scene.header.alpha is not None:
        values, alpha = values[..., :-1], values[..., -1]
    values = values[..., 0] if scene.header.values.ndim == 2 else values
    return replace(scene.header, values=values, alpha=alpha, valid=None), scene.size


def _measure(images: Sequence[Path], options: InitOptions) -> list[PairStats]:
    """Summarise some evenly spaced images. An unreadable one is passed over."""
    step, measured, pixels = math.ceil(len(images) / _MEASURED_IMAGES), [], 0
    for path in (path for start in range(step) for path in images[start::step]):
        with suppress(DataError):
            image, size = _pixels_of(path)
            measured.append(
                PairStats(
                    Pair(path.name, path, ()),
                    options.image_format,
                    size,
                    summarise_bands(image, options.image_format)[0],
                )
            )
            pixels += math.prod(image.values.shape[:2])
        if len(measured) == _MEASURED_IMAGES or pixels > _MEASURED_PIXELS:
            break
    if not measured:
        raise DataError(f"None of the {len(images):,} images can be read. Check that the folder is the right one.")
    return measured


def _answers(folder: Path) -> dict[str, Any]:
    return dict(type="ExportDataset", data_root=str(folder.resolve()), format="answers")


def config_for_images(images: Sequence[Path], folder: Path, **flags: Any) -> Config:
    """Return a frozen backbone's config, which trains on all the answers in `folder`. `flags` are `init`'s.

    Its classes are still to be set, with `set_classes`.
    """
    options = InitOptions(folder, **flags)
    if not (backbone := choose_backbone(options)).frozen_source:
        raise ConfigError(f"--backbone {options.backbone} is not frozen. Choose a DINOv2, such as dinov2-small.")
    measured = _measure(images, options)
    metainfo = dict(classes=["class_0", "class_1"], palette=[[0, 0, 0], [255, 255, 255]])
    sizes, image_format = (
        [stats.size or () for stats in measured],
        choose_image_format(measured, measured, options),
    )
    plan = Plan(options, metainfo, dict(train=_answers(folder)), sizes, image_format, backbone)
    cfg = Config.fromstring(plan.config_source(), ".py")
    for name in (f"{split}_{kind}" for split in ("val", "test") for kind in ("dataloader", "cfg", "evaluator")):
        cfg[name] = None
    return cfg


def config_from_model(cfg: Config, folder: Path) -> Config:
    """Return a model's config, with the answers in `folder` joined to its training data."""
    cfg = copy_for_new_run(cfg)
    dataset, answers = cfg.train_dataloader.dataset.to_dict(), _answers(folder)
    # Another folder's answers keep their names, whatever the classes are renamed to here.
    named = dict(export_names=list(dataset["metainfo"]["classes"]))
    parts = [
        named | part if part.get("format") == "answers" else part for part in parts_of(dataset) if part != answers
    ]
    cfg.train_dataloader.dataset = dataset | join_parts([*parts, answers])
    return cfg


def find_masks(
    images: Sequence[Path], masks: Path, on_problem: Callable[[Path, str], None] | None = None, **flags: Any
) -> tuple[MaskSpec, dict[Path, Path | ShapeAnnotation]]:
    """Pair images with a folder of masks or an export, and find its classes as `init` with these `flags` does.

    `on_problem` gets each image that has a mask but cannot be used, and the reason.
    """
    options, annotations = InitOptions(masks, **flags), annotations_at(masks)
    root = os.path.commonpath([image.absolute().parent for image in images])
    names = {image: image.absolute().relative_to(root).with_suffix("").as_posix() for image in images}
    if annotations:
        pairs = pair_with_annotations(names, annotations)
    else:
        pairs = pair_by_path_ending(names, masks, ("", options.mask_suffix or "_mask"), {})
    if not (pairs := [pair for pair in pairs if pair.masks]):
        raise DataError(f"No file in {masks} is named like an image. Give each mask its image's name.")
    classes: Classes | None = export_classes(annotations, options, alone=True) if annotations else None
    spec = (
        classes.spec(options.mask_orientation)
        if classes
        else replace(ANY_VALUES, orientation=options.mask_orientation)
    )
    scanned = scan(pairs, spec, "masks", options)
    if not (usable := [stats for stats in scanned if not stats.problems]):
        refuse([problem for stats in scanned for problem in stats.problems])
    for stats in scanned:
        if stats.problems and on_problem:
            on_problem(stats.pair.image, stats.problems[0])
    if classes is None:
        contents = [stats.mask for stats in usable if stats.mask]
        classes = find_classes(contents, ClassFlags.parse(options), str(masks), None)
    classes, background, _ = choose_background(classes, usable, options)
    spec = replace(classes.spec(options.mask_orientation), background=background)
    return spec, {stats.pair.image: stats.pair.masks[0] for stats in usable}
