"""CPU time of the few-image model's `fit` and `predict` beside an earlier release's, and of its ONNX graph."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from epistemic.data_sets import DATA_SETS, save, spread
from mmseg_vbll import apis
from speed.few_images import cpu_seconds

_WORKER, _REPOSITORY = Path(__file__).parent / "speed/few_images.py", Path(__file__).parents[2]
_TEST_IMAGES, _STEPS = 12, ("fit", "predict", "onnx")


def _beside_release(step: str, root: Path, classes: tuple[str, ...], release: Path) -> None:
    """The two run at once, on a thread each, so that they meet the same load. Finished ones are not repeated."""
    workers = []
    for name, package in dict(release=release, ours=_REPOSITORY).items():
        if not (root / name / f"{step}.json").exists():
            settings = dict(PYTHONPATH=str(package), OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
            command: list[str | Path] = [sys.executable, _WORKER, step, root, root / name, *classes]
            workers.append(subprocess.Popen(command, env=os.environ | settings, stdout=sys.stderr))
    if any([worker.wait() for worker in workers]):
        raise SystemExit(f"A run on {root} failed.")
    for name in ("release", "ours"):
        result = json.loads((root / name / f"{step}.json").read_text())
        print(root.name, name, *(f"{key}: {value:.3g}" for key, value in result.items()), sep=" | ", flush=True)


def _graph_beside_predict(root: Path) -> None:
    import onnxruntime

    files, graph = (root / "ours/model/config.py", root / "ours/model/model.pth"), root / "ours/labels.onnx"
    if not graph.exists():
        apis.export(*files, graph, labels_only=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    torch.set_num_threads(1)
    session, model = onnxruntime.InferenceSession(graph, options), apis.Inferencer(*files, device="cpu")
    image = np.asarray(Image.open(min((root / "test/images").iterdir())))
    works = dict(graph=lambda: session.run(None, dict(image=image[None]))[0], predict=lambda: model(image))
    same = np.mean(works["graph"]() == works["predict"]()["labels"])
    turns = [{name: cpu_seconds(work) for name, work in works.items()} for _ in range(7)]
    times = {name: np.median([turn[name] for turn in turns]) for name in works}
    print(root.name, *(f"{name}: {value:.3g}" for name, value in times.items()), f"same: {same:.2%}", sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--release", type=Path, required=True, help="a checkout of the release to compare with")
    parser.add_argument("--only", nargs="+", choices=_STEPS, default=_STEPS, help="the others need `fit`")
    parser.add_argument("--work", type=Path, default=Path("work_dirs/few_images"))
    parser.add_argument("--sets", nargs="+", choices=list(DATA_SETS), default=["camvid", "polyps"])
    parser.add_argument("--count", type=int, default=20, help="labelled images (default: %(default)s)")
    options = parser.parse_args()
    for name in options.sets:
        root = options.work.resolve() / f"{name}-{options.count}"
        if not (root / "test").exists():
            pools, test = DATA_SETS[name].pools(options.data)
            save(spread(pools[0], options.count), root / "data")
            save(spread(test, _TEST_IMAGES), root / "test")
        for step in options.only:
            if step == "onnx":
                _graph_beside_predict(root)
            else:
                _beside_release(step, root, DATA_SETS[name].classes, options.release.resolve())


if __name__ == "__main__":
    main()
