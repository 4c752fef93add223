"""Check built datasets, ours and mmseg's, against their files and against the rest of a config."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info, is_main_process

from mmseg_vbll.compat.configs import last_head_of, metrics_of, segmentor_of, type_name
from mmseg_vbll.datasets.checks import (
    Split,
    SplitReport,
    check_class_counts,
    note_duplicates,
    report_files,
)
from mmseg_vbll.datasets.stock import stock_split
from mmseg_vbll.datasets.wrappers import unwrap_datasets
from mmseg_vbll.labels.problems import refuse


def describe_dataset(cfg: Mapping[str, Any], name: str, dataset: Any) -> Split | None:
    """Return an unwrapped dataset's files and how they are read, or None if that cannot be known."""
    if hasattr(dataset, "as_split"):
        return dataset.as_split(name)
    if not (head := last_head_of(cfg)):
        return None
    # mmseg's loader leaves void as it is in the files, so the head and the metrics decide which value that is.
    metrics = metrics_of(cfg, name)
    unscored = [label for m in metrics for label in (m.get("ignore_index", 255), *m.get("unknown_ids", ()))]
    return stock_split(dataset, name, head.get("ignore_index", 255), unscored)


def setting_problems(cfg: Mapping[str, Any], split: Split) -> Iterator[str]:
    """Yield a message for each setting of the model or the metrics that disagrees with the dataset."""
    model, head, metrics = segmentor_of(cfg), last_head_of(cfg), metrics_of(cfg, split.name)
    if split.encoding is None or not head or any(metric.get("anomaly_masks") for metric in metrics):
        return
    if max(head.get("num_classes", len(split.classes)), 2) != len(split.classes):
        yield (
            f"The {split.name} dataset has {len(split.classes)} classes, but model.decode_head.num_classes is "
            f"{head['num_classes']}. Make them agree."
        )
    found = {f"{split.name}_evaluator.ignore_index": metric.get("ignore_index", 255) for metric in metrics}
    if split.name == "train":
        found["model.decode_head.ignore_index"] = head.get("ignore_index", 255)
        # Our segmentors pad with the head's ignore_index, whatever seg_pad_val is.
        if not type_name(model).startswith(("Uncertainty", "SecondOpinion")):
            preprocessor = model.get("data_preprocessor") or {}
            found["model.data_preprocessor.seg_pad_val"] = preprocessor.get("seg_pad_val", 255)
    for name, value in found.items():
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
        known = seen.setdefault(repr((split.survey, split.stock_class)), set())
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
        own = split.survey.of_all(split.pairing.pairs[rank::processes], f"Checking {split.name}")
        reports.append(report_files(split, [finding for share in all_gather_object(own) for finding in share]))
    if complete:
        check_class_counts(parts, reports)
    for split, report in zip(parts, reports, strict=True):
        report.problems[:0] = setting_problems(cfg, split)
    return reports


def _fingerprint(parts: Sequence[Split]) -> str:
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
    reports, fresh = [], []
    for name, dataset in datasets.items():
        inner = unwrap_datasets(dataset)
        described = (describe_dataset(cfg, name, part) for part in inner if getattr(part, "check", True))
        parts = [split for split in described if split is not None]
        fingerprint = _fingerprint(parts)
        if all(all_gather_object(fingerprint in passed)):
            problems += [problem for split in parts for problem in setting_problems(cfg, split)]
            continue
        fresh.append(fingerprint)
        reports += report_datasets(cfg, parts, complete=len(parts) == len(inner))
    note_duplicates(reports)
    problems += [problem for report in reports for problem in report.problems]
    refuse(
        list(dict.fromkeys(problems)),
        "If the pipeline already deals with this, set default_hooks.vbll=dict(type='VBLLHook', check_data=False).",
    )
    if cache and fresh and is_main_process():
        cache.write_text("\n".join([*passed, *fresh]) + "\n")
    return list(dict.fromkeys(warning for report in reports for warning in report.warnings))
