"""Reading, splitting and reporting."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmseg_vbll.errors import DataError


def read_table(path: Path) -> Tensor:
    """A CSV file with a header, whose last column is the target."""
    if not path.is_file():
        raise DataError(f"{path} does not exist. Give the folder that holds {path.name}.")
    return torch.from_numpy(np.loadtxt(path, delimiter=",", skiprows=1, dtype=np.float32))


@dataclass(frozen=True)
class Split:
    """Inputs and targets of each part, standardised with the training part's `centre` and `spread`."""

    train: tuple[Tensor, Tensor]
    val: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    centre: Tensor
    spread: Tensor

    @classmethod
    def at_random(cls, table: Tensor, seed: int) -> "Split":
        """72% for training, 18% for validation and 10% for testing."""
        shuffled = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))]
        parts = shuffled.tensor_split([round(0.72 * len(table)), round(0.9 * len(table))])
        centre, spread = parts[0].mean(0), parts[0].std(0)
        train, val, test = (((part - centre) / spread).tensor_split([-1], dim=1) for part in parts)
        return cls((train[0], train[1]), (val[0], val[1]), (test[0], test[1]), centre, spread)


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """What an earlier run left in a JSON file, or else a new result, which is left there."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()), encoding="utf-8")
    return json.loads(path.read_text(encoding="utf-8"))


def mean_and_error(values: Sequence[float]) -> tuple[float, float]:
    """The mean over seeds and its standard error."""
    return float(np.mean(values)), float(np.std(values, ddof=1) / np.sqrt(len(values)))


def summary(values: Sequence[float], digits: int = 2) -> str:
    parts = mean_and_error(values) if len(values) > 1 else values
    return " ± ".join(f"{part:.{digits}f}" for part in parts).replace("-", "−")


def report(rows: list[list[str]], path: Path) -> None:
    """Print a Markdown table, and save it."""
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    text = "\n".join([lines[0], "|---" + "|---:" * (len(rows[0]) - 1) + "|", *lines[1:]]) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    print(text)
