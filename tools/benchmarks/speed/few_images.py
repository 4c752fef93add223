"""Time `fit` and `predict` of whichever mmseg_vbll is on the path. compare_few_images.py runs this script."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmseg_vbll import apis

_VOID = 255


def cpu_seconds(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    start = time.process_time()
    work(*arguments, **options)
    return time.process_time() - start


def _miou(labels: Path, masks: Path, classes: int) -> float:
    counts = np.zeros((classes, classes))
    for path in masks.iterdir():
        true, found = np.asarray(Image.open(path)), np.asarray(Image.open(labels / path.name))
        np.add.at(counts, (true[true != _VOID], found[true != _VOID]), 1)
    return float(100 * np.nanmean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())))


def fit(root: Path, out: Path, classes: list[str]) -> dict[str, float]:
    shutil.rmtree(out, ignore_errors=True)
    os.environ["MMSEG_VBLL_CACHE"] = str(out / "cache")
    named = [f"{name}={value}" for value, name in enumerate(classes)]
    apis.init(root / "data", out / "config.py", backbone="dinov2-small", classes=named, void=[_VOID])
    result = dict(fit=cpu_seconds(apis.fit, out / "config.py", None, out / "model", device="cpu"))
    if (out / "cache").exists():
        result["second fit"] = cpu_seconds(apis.fit, out / "config.py", None, out / "again", device="cpu")
    return result


def predict(root: Path, out: Path, classes: list[str]) -> dict[str, float]:
    """The time that one more image takes, with all its files: a run on one image is subtracted."""
    files, images = (out / "model/config.py", out / "model/model.pth"), sorted((root / "test/images").iterdir())
    with tempfile.TemporaryDirectory() as folder:
        runs = dict(warm_up=images[:1], one=images[:1], all=images)
        _, one, every = (
            cpu_seconds(apis.predict, *files, part, Path(folder, name), device="cpu")
            for name, part in runs.items()
        )
        miou = _miou(Path(folder, "all/labels"), root / "test/masks", len(classes))
    return dict(predict=(every - one) / (len(images) - 1), mIoU=miou)


if __name__ == "__main__":
    step, root, out, *classes = sys.argv[1:]
    result = dict(fit=fit, predict=predict)[step](Path(root), Path(out), classes)
    Path(out, f"{step}.json").write_text(json.dumps(result))
