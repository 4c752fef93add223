"""Check one of mmseg's own datasets, whose loaders read less than ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmseg_vbll.datasets.checks import Split, SplitReport, build_split_report, some_of
from mmseg_vbll.datasets.transforms import image_loader
from mmseg_vbll.files.listing import Pair, Pairing, list_images
from mmseg_vbll.files.masks import MaskEncoding, Value


def stock_encoding(dataset: Any, unknown: Sequence[int] = ()) -> MaskEncoding:
    """What LoadAnnotations makes of each value."""
    classes, ignored = len(dataset.metainfo["classes"]), dataset.ignore_index
    labels: dict[Value, int] = {}
    for value in range(256):
        label = value if not dataset.reduce_zero_label or value == 255 else (value - 1) % 256
        label = (dataset.label_map or {}).get(label, label)
        if label < classes or label in (ignored, *unknown):
            labels[value] = label
    return MaskEncoding(labels, False, ignored)


def check_stock(dataset: Any, name: str, unknown: Sequence[int]) -> tuple[Split, SplitReport]:
    files = [dataset.get_data_info(index) for index in range(len(dataset))]
    pairs = [
        Pair(entry["img_path"], Path(entry["img_path"]), tuple(filter(Path.exists, map(Path, masks))))
        for entry in files
        for masks in [[entry["seg_map_path"]] if entry.get("seg_map_path") else []]
    ]
    loader = image_loader(dataset.pipeline.transforms)
    encoding = stock_encoding(dataset, unknown) if any(entry.get("seg_map_path") for entry in files) else None
    classes = list(dataset.metainfo["classes"])
    split = Split(name, Pairing(pairs), classes, encoding, None, loader.value_range if loader else None)
    findings = split.survey.of_all(pairs, f"Checking {name}")
    report = build_split_report(split, findings)

    kind = type(dataset).__name__
    if coloured := [finding.mask.path for finding in findings if finding.mask and finding.mask.channels > 1]:
        report.problems.append(
            f"{kind} cannot read masks with channels: {some_of(coloured)}. Use FolderSegDataset."
        )
    folder = Path(dataset.data_prefix["img_path"])
    if not dataset.ann_file and folder.is_dir():
        dropped = [path for path in list_images(folder)[0] if not path.name.endswith(dataset.img_suffix)]
        if dropped:
            report.warnings.append(
                f"{kind} reads only *{dataset.img_suffix}, and leaves out {some_of(dropped)}. FolderSegDataset "
                "reads every kind."
            )
    return split, report
