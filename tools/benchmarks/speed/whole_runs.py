"""`predict` from files to files, on a large image and on many. Memory is the host's, even with a GPU."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from PIL import Image

from mmseg_vbll import apis
from speed.measuring import Row, gibibytes, in_new_process, seconds
from speed.subjects import Subjects


def _save_model(subjects: Subjects, folder: Path) -> None:
    subjects.config(19).dump(folder / "config.py")
    meta = dict(dataset_meta=dict(classes=list(map(str, range(19))), palette=torch.randint(256, (19, 3)).tolist()))
    torch.save(dict(state_dict=subjects.model(19).cpu().state_dict(), meta=meta), folder / "model.pth")


def _ours(device: str, folder: Path, inputs: Path, panels: bool = True) -> tuple[float, float]:
    def work() -> None:
        files, outputs = (folder / "config.py", folder / "model.pth"), ["labels", "maps", *["panels"] * panels]
        result = apis.predict(
            *files, inputs, folder / "out", outputs=outputs, native_size=True, device=device, overwrite=True
        )
        if result.failed:
            raise RuntimeError(f"Some images failed: {result.failed}")

    return seconds(work), gibibytes()


@torch.no_grad()
def _stock(subjects: Subjects) -> float:
    subjects.model(19, bayesian=False).test_step(subjects.batch(1, 4000, 6000, 19))
    return gibibytes()


def large_image_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, results = Path(name), []
        _save_model(subjects, folder)
        for size in ((4000, 6000), (2000, 3000)):
            Image.fromarray(subjects.picture(*size)).save(folder / "large.jpg", quality=95)
            results.append(in_new_process(_ours, subjects.device, folder, folder / "large.jpg"))
    yield "`predict` on 4000×6000", results[0][0], "a quarter of the pixels", results[1][0], "s"
    yield "Its peak memory", results[0][1], "stock mmseg, labels only", in_new_process(_stock, subjects), "GiB"


def many_images_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder, peaks = Path(name), []
        _save_model(subjects, folder)
        Image.fromarray(subjects.picture(180, 240)).save(folder / "one.jpg")
        (folder / "many").mkdir()
        for count in (100, 1000):
            for index in range(count):
                shutil.copy(folder / "one.jpg", folder / f"many/{index}.jpg")
            # Panels would take many minutes.
            peaks.append(in_new_process(_ours, subjects.device, folder, folder / "many", False)[1])
    yield "Peak memory of `predict` on 1,000 images, without panels", peaks[1], "100 images", peaks[0], "GiB"
