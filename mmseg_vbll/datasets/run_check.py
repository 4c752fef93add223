"""Check our datasets before a Runner starts. Each attaches this itself, so no config can forget it."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mmengine.dist import all_gather_object, is_main_process
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.compat.safe_training import guard_training
from mmseg_vbll.datasets.checks import Split, build_split_report, refuse
from mmseg_vbll.datasets.provenance import META_KEY, check_class_order, label_changes, range_changes, reading_of

#: In the work folder: the fingerprints of the splits that have passed.
_PASSED = "checked_data.txt"


def setting_problems(cfg: Mapping[str, Any], split: Split) -> Iterator[str]:
    """Where the model, the padding or the metric disagrees with the dataset."""
    model = cfg.get("model") or {}
    head = model.get("module", model).get("decode_head") if isinstance(model, Mapping) else None
    metrics = metrics_of(cfg, split.name)
    if split.encoding is None or not isinstance(head, Mapping) or any(m.get("anomaly_masks") for m in metrics):
        return
    if max(head.get("num_classes", len(split.classes)), 2) != len(split.classes):
        yield (
            f"The {split.name} dataset has {len(split.classes)} classes, but model.decode_head.num_classes is "
            f"{head['num_classes']}. Make them agree."
        )
    found = {f"{split.name}_evaluator.ignore_index": metric.get("ignore_index", 255) for metric in metrics}
    if split.name == "train":
        found["model.decode_head.ignore_index"] = head.get("ignore_index", 255)
        found["model.data_preprocessor.seg_pad_val"] = (model.get("data_preprocessor") or {}).get(
            "seg_pad_val", 255
        )
    for name, value in found.items():
        if value != split.encoding.ignore_index:
            yield (
                f"{name} is {value}, but the {split.name} dataset marks void with {split.encoding.ignore_index}. "
                "Give them one value; FolderSegDataset's `void_values` turns any mask value into 255."
            )


def _fingerprint(split: Split) -> str:
    files = [path for pair in split.pairing.pairs for path in (pair.image, *pair.masks)]
    stamps = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, filter(os.path.exists, files))]
    return hashlib.sha256(ascii((split, stamps)).encode()).hexdigest()


def _holds(outer: Any, dataset: Any) -> bool:
    inner = [outer.dataset] if hasattr(outer, "dataset") else getattr(outer, "datasets", ())
    return outer is dataset or any(_holds(part, dataset) for part in inner)


class DataCheck(Hook):
    """Reads every file, shared among the processes. Files that passed in this work folder are not read again."""

    def __init__(self) -> None:
        self._waiting: list[Any] = []
        self._current: list[Split] = []

    @classmethod
    def attach(cls, runner: Runner, dataset: Any) -> None:
        if not any(isinstance(hook, cls) for hook in runner.hooks):
            runner.register_hook(cls())
        next(hook for hook in runner.hooks if isinstance(hook, cls))._waiting.append(dataset)

    def _splits(self, runner: Runner) -> Iterator[Split]:
        waiting, self._waiting = self._waiting, []
        for name in ("train", "val", "test"):
            # The public attribute would build a loop that this run does not use.
            loader = getattr(getattr(runner, f"_{name}_loop"), "dataloader", None)
            yield from (dataset.as_split(name) for dataset in waiting if _holds(loader, dataset))

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        for split in self._current[:1]:
            checkpoint["meta"][META_KEY] = reading_of(split.value_range, split.encoding)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        for split in self._current[:1]:
            # A new training may start from a model of other data.
            if split.name != "train" or runner._resume:
                meta = checkpoint.get("meta") or {}
                check_class_order(meta, split.classes, "The checkpoint")
                for change in range_changes(meta, split.value_range) + label_changes(meta, split.encoding):
                    runner.logger.warning(change)

    def before_run(self, runner: Runner) -> None:
        record = Path(runner.work_dir) / _PASSED
        passed = record.read_text().split() if record.is_file() else []
        problems: list[str] = []
        fresh = []
        # Registering another hook in this loop can make the Runner call this one twice.
        splits = list(self._splits(runner))
        self._current = splits or self._current
        for split in splits:
            if split.name == "train":
                guard_training(runner)
            problems += setting_problems(runner.cfg, split)
            fingerprint = _fingerprint(split)
            if all(all_gather_object(fingerprint in passed)):
                continue
            own = split.pairing.pairs[runner.rank :: runner.world_size]
            shares = all_gather_object(split.survey.of_all(own, f"Checking {split.name}"))
            report = build_split_report(split, [finding for share in shares for finding in share])
            for warning in report.warnings:
                runner.logger.warning(warning)
            problems += report.problems
            fresh.append(fingerprint)
        refuse(list(dict.fromkeys(problems)))
        if fresh and is_main_process():
            record.write_text("\n".join([*passed, *fresh]) + "\n")
