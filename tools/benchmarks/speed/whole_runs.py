"""`predict` from files to files, with every default output. Memory is the host's, even with a GPU."""

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.inference.model import LoadedModel
from speed.measuring import Row, gibibytes, in_new_process, seconds
from speed.subjects import Subjects

# The size, the number and the format of the images in each timed folder.
_FOLDERS = (((1024, 2048), 6, "png"), ((360, 480), 80, "jpg"))
_LARGE = "`predict` on 4000×6000, with a config that tests on whole images"


def save_model(subjects: Subjects, folder: Path, classes: int = 19, whole: bool = False) -> tuple[Path, Path]:
    """Returns the config and the checkpoint. It never resizes images, and with `whole` it has no windows."""
    cfg = subjects.config(classes)
    cfg.model.test_cfg = dict(mode="whole") if whole else cfg.model.test_cfg
    cfg.test_pipeline = [step for step in cfg.test_pipeline if step.type != "Resize"]
    cfg.test_dataloader.dataset.pipeline = cfg.test_pipeline
    cfg.dump(folder / "config.py")
    legend = dict(classes=list(map(str, range(classes))), palette=torch.randint(256, (classes, 3)).tolist())
    state = subjects.model(classes).cpu().state_dict()
    torch.save(dict(state_dict=state, meta=dict(dataset_meta=legend)), folder / "model.pth")
    return folder / "config.py", folder / "model.pth"


def _predict(device: str, folder: Path, inputs: Path) -> None:
    out = tempfile.mkdtemp(dir=folder)
    if failed := apis.predict(folder / "config.py", folder / "model.pth", inputs, out, device=device).failed:
        raise RuntimeError(f"Some images failed: {failed}")


def _peak(device: str, folder: Path, inputs: Path) -> float:
    _predict(device, folder, inputs)
    return gibibytes()


def _save_images(subjects: Subjects, folder: Path, size: tuple[int, int], count: int, suffix: str) -> None:
    folder.mkdir()
    for index, picture in enumerate(np.split(subjects.picture(count * size[0], size[1]), count)):
        Image.fromarray(picture).save(folder / f"{index}.{suffix}", quality=95, compress_level=1)


def _folder_times(device: str, folder: Path, inputs: Path, rounds: int) -> dict[str, float]:
    """The network starts from decoded images in memory, and stops at the tensors of the labels and maps."""
    model = LoadedModel.load(folder / "config.py", folder / "model.pth", device)
    prepared = [(source, *model.prepare(source)) for source in map(model.open_image, inputs.iterdir())]

    def network(images: list[tuple]) -> None:
        for image in images:
            list(model.predict_blocks(*image))

    network(prepared[:1])
    works = dict(ours=lambda: _predict(device, folder, inputs), network=lambda: network(prepared))
    times = [{name: seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: float(np.median([one[name] for one in times])) for name in works}


def folder_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    for size, count, suffix in _FOLDERS:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            save_model(subjects, folder)
            _save_images(subjects, folder / "images", size, count, suffix)
            times = _folder_times(subjects.device, folder, folder / "images", min(rounds, 2))
        work = f"`predict` on {count} images of {size[0]}×{size[1]}, with every default output"
        yield work, times["ours"], "their labels and maps alone", times["network"], "s"


@contextmanager
def _large_images(subjects: Subjects) -> Iterator[tuple[Path, list[Path]]]:
    """A folder with a model that tests on whole images, and two JPEGs that are too large for that."""
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, "large.jpg"), Path(name, "quarter.jpg")]
        save_model(subjects, Path(name), whole=True)
        for path, size in zip(paths, ((4000, 6000), (2000, 3000)), strict=True):
            Image.fromarray(subjects.picture(*size)).save(path, quality=95)
        yield Path(name), paths


def large_image_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    with _large_images(subjects) as (folder, paths):
        large, quarter = (seconds(functools.partial(_predict, subjects.device, folder, path)) for path in paths)
    yield _LARGE, large, "a quarter of the pixels", quarter, "s"


def run_memory_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    with _large_images(subjects) as (folder, paths):
        large, quarter = (in_new_process(_peak, subjects.device, folder, path) for path in paths)
        yield _LARGE, large, "a quarter of the pixels", quarter, "GiB"
        for count in (50, 500):
            _save_images(subjects, folder / str(count), (90, 120), count, "jpg")
        many, few = (in_new_process(_peak, subjects.device, folder, folder / name) for name in ("500", "50"))
        yield "`predict` on 500 images of 90×120", many, "50 images", few, "GiB"
