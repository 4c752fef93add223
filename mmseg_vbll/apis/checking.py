"""Every problem in a config's data, before training."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine.registry import init_default_scope
from mmseg.registry import DATASETS

from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.datasets import FolderSegDataset
from mmseg_vbll.datasets.checks import SplitReport, check_split
from mmseg_vbll.datasets.run_check import setting_problems
from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.datasets.stock import check_stock
from mmseg_vbll.errors import ConfigError, VBLLError
from mmseg_vbll.loading.reading import read_config


@dataclass(frozen=True)
class CheckResult:
    """A report for each dataset of each split. The test split is left out if it is the validation split."""

    splits: list[SplitReport]

    @property
    def problems(self) -> list[str]:
        return list(dict.fromkeys(problem for report in self.splits for problem in report.problems))


def _check_dataset(cfg: Any, name: str, settings: dict[str, Any]) -> SplitReport:
    try:
        dataset = DATASETS.build(settings)
    except (VBLLError, OSError, ValueError, AssertionError, KeyError, TypeError) as error:
        return SplitReport(name, 0, 0, {}, {}, problems=[f"The {name} dataset cannot be built: {error}"])
    if isinstance(dataset, FolderSegDataset):
        split = dataset.as_split(name)
        report = check_split(split)
    else:
        unknown = [label for metric in metrics_of(cfg, name) for label in metric.get("unknown_ids", ())]
        split, report = check_stock(dataset, name, unknown)
    return dataclasses.replace(report, problems=[*setting_problems(cfg, split), *report.problems])


def check(config: str | Path) -> CheckResult:
    """Read every image and mask of a config's splits."""
    cfg = read_config(config)
    init_default_scope(cfg.get("default_scope") or "mmseg")
    splits = {name: (cfg.get(f"{name}_dataloader") or {}).get("dataset") for name in ("train", "val", "test")}
    if splits["test"] == splits["val"]:
        del splits["test"]
    if not any(splits.values()):
        raise ConfigError(f"{config} names no data. Give a config with a train_dataloader, such as `init` writes.")
    parts = [(name, part) for name, dataset in splits.items() if dataset for part in plain_datasets(dataset)]
    return CheckResult([_check_dataset(cfg, name, part) for name, part in parts])
