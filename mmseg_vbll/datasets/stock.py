"""Describe how one of mmseg's own datasets reads its files, so that it gets the same checks as ours."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmseg.datasets import LoadAnnotations

from mmseg_vbll.datasets.checks import Split
from mmseg_vbll.datasets.transforms import image_format_of, image_loader
from mmseg_vbll.io.listing import Pair, Pairing, list_images
from mmseg_vbll.io.masks import Value
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.labels.problems import format_list


def stock_encoding(dataset: Any, unknown: Sequence[int] = (), ignore_index: int | None = None) -> MaskEncoding:
    """Return the label that LoadAnnotations gives each mask value. `unknown` labels are accepted as well."""
    classes = len(dataset.metainfo["classes"])
    ignored = dataset.ignore_index if ignore_index is None else ignore_index
    labels: dict[Value, int] = {}
    for value in range(256):
        label = value if not dataset.reduce_zero_label or value == 255 else (value - 1) % 256
        label = (dataset.label_map or {}).get(label, label)
        if label < classes or label in (ignored, *unknown):
            labels[value] = label
    return MaskEncoding(labels, False, ignored)


def _all_steps(steps: Iterable[Any]) -> Iterator[Any]:
    """Yield built pipeline steps, and those inside TestTimeAug, RandomChoice and the like."""
    for step in steps:
        yield step
        yield from _all_steps(getattr(step, "subroutines", None) or getattr(step, "transforms", None) or ())


def stock_split(dataset: Any, name: str, ignore_index: int, unknown: Sequence[int]) -> Split | None:
    """Describe the dataset for a check. Returns None if its files are remote, or have a custom image loader."""
    steps = list(_all_steps(getattr(getattr(dataset, "pipeline", None), "transforms", ())))
    loader = image_loader(steps)
    plain = [step for step in steps if type(step) is LoadImageFromFile and not step.backend_args]
    if not (hasattr(dataset, "reduce_zero_label") and (loader or plain)):
        return None
    entries = [dataset.get_data_info(index) for index in range(len(dataset))]
    if any("://" in str(entry["img_path"]) for entry in entries):
        return None
    pairs = [
        Pair(str(entry["img_path"]), Path(entry["img_path"]), tuple(Path(m) for m in masks if Path(m).exists()))
        for entry in entries
        for masks in [[entry["seg_map_path"]] if entry.get("seg_map_path") else []]
    ]

    kind, classes, warnings = type(dataset).__name__, list(dataset.metainfo.get("classes") or ()), []
    has_masks = bool(classes) and any(type(step) is LoadAnnotations for step in steps)
    custom = [type(step).__name__ for step in steps if not type(step).__module__.startswith(("mmseg", "mmcv"))]
    if has_masks and custom:
        warnings.append(f"The {name} masks are not checked, because {custom[0]} may change their labels.")
    folder = Path(dataset.data_prefix.get("img_path", ""))
    if not dataset.ann_file and folder.name and folder.is_dir():
        dropped = [path for path in list_images(folder)[0] if not path.name.endswith(dataset.img_suffix)]
        if dropped:
            warnings.append(
                f"{kind} reads only *{dataset.img_suffix}, and leaves out {format_list(dropped)}. FolderSegDataset "
                "reads every format."
            )
    masks = MaskSpec(classes, stock_encoding(dataset, unknown, ignore_index)) if has_masks and not custom else None
    return Split(name, Pairing(pairs), classes, masks, image_format_of(steps), kind, warnings)
