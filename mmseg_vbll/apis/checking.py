"""List every problem in a config's data, without training."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mmengine import Config
from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS

from mmseg_vbll.datasets.checks import SplitReport, note_duplicates
from mmseg_vbll.datasets.settings import plain_datasets, split_dataset
from mmseg_vbll.datasets.validation import describe_dataset, report_datasets
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.inference.loading import read_config


@dataclass(frozen=True)
class CheckResult:
    """A report for each dataset of each split. The test split is left out if it is the validation split."""

    splits: list[SplitReport]

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(problem for report in self.splits for problem in report.problems))


def _check_split(cfg: Config, name: str) -> Iterator[SplitReport]:
    all_settings, parts = plain_datasets(cfg[f"{name}_dataloader"]["dataset"]), []
    for settings in all_settings:
        try:
            dataset = DATASETS.build(settings)
        except (VBLLError, OSError, ValueError, AssertionError, KeyError, TypeError) as error:
            yield SplitReport(name, 0, 0, {}, {}, problems=[f"The {name} dataset cannot be built: {error}"])
            continue
        if split := describe_dataset(cfg, name, dataset):
            parts.append(split)
        else:
            warning = f"The {name} dataset is not checked: its files are remote, or it has a custom loader."
            yield SplitReport(name, len(dataset), 0, {}, {}, warnings=[warning])
    yield from report_datasets(cfg, parts, complete=len(parts) == len(all_settings))


def check(config: str | Path) -> CheckResult:
    """Read every image and mask of a config's splits."""
    cfg = read_config(config)
    init_default_scope(cfg.get("default_scope") or "mmseg")
    splits = {name: split_dataset(cfg, name) for name in ("train", "val", "test")}
    if splits["test"] == splits["val"]:
        del splits["test"]
    if not any(splits.values()):
        raise ConfigError(f"{config} names no data. Give a config with a train_dataloader, such as `init` writes.")
    reports = [report for name in splits if splits[name] for report in _check_split(cfg, name)]
    note_duplicates(reports)
    return CheckResult(reports)
