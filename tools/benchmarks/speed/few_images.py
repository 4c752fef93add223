"""Time `fit` and `predict` of whichever mmseg_vbll is on the path. compare_few_images.py runs this script."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mmseg_vbll import apis

_VOID = 255


def _cpu_seconds(work: Callable[..., Any], *arguments: Any) -> float:
    start = time.process_time()
    work(*arguments, device="cpu")
    return time.process_time() - start


def _miou(labels: Path, masks: Path, classes: int) -> float:
    counts = np.zeros((classes, classes))
    for path in masks.iterdir():
        true, found = np.asarray(Image.open(path)), np.asarray(Image.open(labels / path.name))
        np.add.at(counts, (true[true != _VOID], found[true != _VOID]), 1)
    return float(100 * np.nanmean(counts.diagonal() / (counts.sum(0) + counts.sum(1) - counts.diagonal())))


def main(root: Path, out: Path, classes: list[str]) -> None:
    shutil.rmtree(out, ignore_errors=True)
    os.environ["MMSEG_VBLL_CACHE"] = str(out / "cache")
    named = [f"{name}={value}" for value, name in enumerate(classes)]
    apis.init(root / "data", out / "config.py", backbone="dinov2-small", classes=named, void=[_VOID])
    result = dict(fit=_cpu_seconds(apis.fit, out / "config.py", None, out / "model"))
    if (out / "cache").exists():
        result["second fit"] = _cpu_seconds(apis.fit, out / "config.py", None, out / "again")
    configs, images = dict(predict=out / "model/config.py"), sorted((root / "test/images").iterdir())
    if "int8=True" in (text := configs["predict"].read_text()):
        configs["float32"] = out / "float32.py"
        configs["float32"].write_text(text.replace("int8=True", "int8=False"))
    for name, config in configs.items():
        result[name] = _cpu_seconds(apis.predict, config, out / "model/model.pth", images, out / name) / len(
            images
        )
        result[f"{name} mIoU"] = _miou(out / name / "labels", root / "test/masks", len(classes))
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
