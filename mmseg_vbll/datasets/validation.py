"""Check a config's built datasets, ours and mmseg's, against their files and against its model and metrics."""

import dataclasses
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmcv.transforms import LoadImageFromFile
from mmengine.dist import all_gather_object, get_dist_info, is_main_process
from mmseg.datasets import LoadAnnotations
from mmseg.registry import MODELS

from mmseg_vbll.compat.configs import last_head_of, metrics_of, registered_class, segmentor_of
from mmseg_vbll.datasets.checks import Split, SplitReport, check_class_counts, note_duplicates, report_files
from mmseg_vbll.datasets.folder import FolderSegDataset
from mmseg_vbll.datasets.scan import scan_pairs
from mmseg_vbll.datasets.transforms import image_format_of, image_loader
from mmseg_vbll.datasets.wrappers import unwrap_datasets
from mmseg_vbll.errors import format_list, refuse
from mmseg_vbll.io.listing import Pair, Pairing, list_images
from mmseg_vbll.io.mask_values import Value
from mmseg_vbll.labels import MaskEncoding, MaskSpec
from mmseg_vbll.models import UncertaintyEncoderDecoder

# No pipeline step of these packages changes labels once the mask is loaded.
_KNOWN_PACKAGES = ("mmcv", "mmseg", "mmseg_vbll")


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


def _stock_pair(info: Mapping[str, Any]) -> Pair:
    mask = info.get("seg_map_path")
    masks = (Path(mask),) if mask and Path(mask).exists() else ()
    return Pair(str(info["img_path"]), Path(info["img_path"]), masks)


def _stock_split(dataset: Any, name: str, ignore_index: int, unknown: Sequence[int]) -> Split | None:
    """Describe one of mmseg's datasets. Returns None if its files are remote, or have a custom image loader."""
    steps = list(_all_steps(getattr(getattr(dataset, "pipeline", None), "transforms", ())))
    has_plain_loader = any(type(step) is LoadImageFromFile and not step.backend_args for step in steps)
    if not (hasattr(dataset, "reduce_zero_label") and (image_loader(steps) or has_plain_loader)):
        return None
    infos = [dataset.get_data_info(index) for index in range(len(dataset))]
    if any("://" in str(info["img_path"]) for info in infos):
        return None

    kind, classes = type(dataset).__name__, list(dataset.metainfo.get("classes") or ())
    masks, warnings = None, []
    if classes and any(type(step) is LoadAnnotations for step in steps):
        if custom := [type(step) for step in steps if type(step).__module__.split(".")[0] not in _KNOWN_PACKAGES]:
            warnings.append(
                f"The {name} masks are not checked, because {custom[0].__name__} may change their labels."
            )
        else:
            masks = MaskSpec(classes, stock_encoding(dataset, unknown, ignore_index))
    folder = Path(dataset.data_prefix.get("img_path", ""))
    if not dataset.ann_file and folder.name and folder.is_dir():
        dropped = [path for path in list_images(folder)[0] if not path.name.endswith(dataset.img_suffix)]
        if dropped:
            warnings.append(
                f"{kind} reads only *{dataset.img_suffix}, and leaves out {format_list(dropped)}. "
                "FolderSegDataset reads every format."
            )
    return Split(
        name, Pairing(list(map(_stock_pair, infos))), classes, masks, image_format_of(steps), kind, warnings
    )


def describe_dataset(cfg: Mapping[str, Any], name: str, dataset: Any) -> Split | None:
    """Return an unwrapped dataset's files and how they are read, or None if that cannot be known."""
    if isinstance(dataset, FolderSegDataset):
        return dataset.as_split(name)
    if not (head := last_head_of(cfg)):
        return None
    # mmseg's loader leaves void as it is in the files, so the head and the metrics decide which value that is.
    metrics = metrics_of(cfg, name)
    unscored = [label for m in metrics for label in (m.get("ignore_index", 255), *m.get("unknown_ids", ()))]
    return _stock_split(dataset, name, head.get("ignore_index", 255), unscored)


def _setting_problems(cfg: Mapping[str, Any], split: Split) -> Iterator[str]:
    """Yield a message for each setting of the model or the metrics that disagrees with the dataset."""
    model, head, metrics = segmentor_of(cfg), last_head_of(cfg), metrics_of(cfg, split.name)
    if split.encoding is None or not head or any(metric.get("anomaly_masks") for metric in metrics):
        return
    if max(head.get("num_classes", len(split.classes)), 2) != len(split.classes):
        yield (
            f"The {split.name} dataset has {len(split.classes)} classes, but model.decode_head.num_classes is "
            f"{head['num_classes']}. Make them agree."
        )
    void_settings = {f"{split.name}_evaluator.ignore_index": metric.get("ignore_index", 255) for metric in metrics}
    if split.name == "train":
        void_settings["model.decode_head.ignore_index"] = head.get("ignore_index", 255)
        # Our segmentors pad with the head's ignore_index, whatever seg_pad_val is.
        if not issubclass(registered_class(model, MODELS), UncertaintyEncoderDecoder):
            preprocessor = model.get("data_preprocessor") or {}
            void_settings["model.data_preprocessor.seg_pad_val"] = preprocessor.get("seg_pad_val", 255)
    for name, value in void_settings.items():
        # A stock head may leave one of the classes out of its loss, and the metric still score it.
        if value != split.encoding.ignore_index >= len(split.classes):
            yield (
                f"{name} is {value}, but the {split.name} dataset marks void with {split.encoding.ignore_index}. "
                "Give them one value; FolderSegDataset's `void_values` turns any mask value into 255."
            )


def _without_repeats(splits: Sequence[Split]) -> Iterator[Split]:
    """Drop the files that an earlier dataset reads in the same way."""
    seen: dict[str, set[object]] = {}
    for split in splits:
        known = seen.setdefault(repr((split.masks, split.image_format, split.stock_class)), set())
        pairs = [pair for pair in split.pairing.pairs if (pair.image, pair.masks) not in known]
        known.update((pair.image, pair.masks) for pair in pairs)
        if pairs:
            yield dataclasses.replace(split, pairing=dataclasses.replace(split.pairing, pairs=pairs))


def report_datasets(cfg: Mapping[str, Any], parts: Sequence[Split], complete: bool = True) -> list[SplitReport]:
    """Read the files of one split's datasets, shared among the processes. Returns a report for each dataset.

    Missing classes are looked for in the joined data, and only if `parts` is the `complete` split.
    """
    rank, processes = get_dist_info()
    parts, reports = list(_without_repeats(parts)), []
    for split in parts:
        pairs = split.pairing.pairs[rank::processes]
        by_process = all_gather_object(
            scan_pairs(pairs, split.masks, split.image_format, f"Checking {split.name}")
        )
        reports.append(report_files(split, [stats for share in by_process for stats in share]))
    if complete:
        check_class_counts(parts, reports)
    for split, report in zip(parts, reports, strict=True):
        report.problems[:0] = _setting_problems(cfg, split)
    return reports


def _fingerprint(parts: Sequence[Split]) -> str:
    """Hash the datasets' settings, and their files' sizes and times."""
    files = [path for split in parts for pair in split.pairing.pairs for path in (pair.image, *pair.masks)]
    stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, filter(os.path.exists, files))]
    return hashlib.sha256(ascii((parts, stamps)).encode()).hexdigest()


def check_datasets(cfg: Mapping[str, Any], datasets: Mapping[str, Any], cache: Path | None = None) -> list[str]:
    """Raise one DataError that lists every problem in the data, or return the warnings.

    Args:
        cfg: the config, for its model and metrics. `default_hooks.vbll.check_data=False` skips the check.
        datasets: for 'train', 'val' or 'test', a built dataset, a wrapper, or a list of them. Datasets with
            `check=False` are skipped.
        cache: a file that lists the splits that have passed, which are not read again until they change.
    """
    if not ((cfg.get("default_hooks") or {}).get("vbll") or {}).get("check_data", True):
        return []
    passed = cache.read_text().split() if cache and cache.is_file() else []
    problems: list[str] = []
    reports, newly_checked = [], []
    for name, dataset in datasets.items():
        inner = unwrap_datasets(dataset)
        described = (describe_dataset(cfg, name, part) for part in inner if getattr(part, "check", True))
        parts = [split for split in described if split is not None]
        fingerprint = _fingerprint(parts)
        if all(all_gather_object(fingerprint in passed)):
            problems += [problem for split in parts for problem in _setting_problems(cfg, split)]
            continue
        newly_checked.append(fingerprint)
        reports += report_datasets(cfg, parts, complete=len(parts) == len(inner))
    note_duplicates(reports)
    problems += [problem for report in reports for problem in report.problems]
    refuse(
        list(dict.fromkeys(problems)),
        "If the pipeline already deals with this, set default_hooks.vbll=dict(type='VBLLHook', check_data=False).",
    )
    if cache and newly_checked and is_main_process():
        cache.write_text("\n".join([*passed, *newly_checked]) + "\n")
    return list(dict.fromkeys(warning for report in reports for warning in report.warnings))
