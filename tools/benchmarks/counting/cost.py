"""The time and memory that objects take."""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio

from counting.quality import Rows
from counting.tasks import TASKS
from mmseg_vbll import apis
from mmseg_vbll.io.geotiff import TILE, Grid
from mmseg_vbll.objects.settings import Cleaning, ObjectSpec
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_writer import RunImage
from mmseg_vbll.runs.spec import RunSpec
from speed.measuring import gibibytes, in_new_process

_IMAGES, _ROUNDS, _SPACING = 12, 3, 32


def beside_predict(data: Path, work: Path) -> Rows:
    """The quickest of some alternating rounds, with every output, and with loading the model."""
    yield ["CPU seconds", "Objects", "`predict`", "With `--objects`", "Ratio"]
    runs = [(TASKS[name], "test", [TASKS[name].counted]) for name in ("polyps", "nuclei", "dubai", "roads")]
    for task, split, classes in [*runs, (TASKS["roads"], "known", [])]:
        model, images = task.model(data, work), sorted((work / task.name / split / "images").iterdir())
        images = images[:: len(images) // _IMAGES][:_IMAGES]
        times, variants = [], [None, classes] * _ROUNDS
        for objects in variants:
            with tempfile.TemporaryDirectory() as folder:
                start = time.process_time()
                result = apis.predict(*model, images, folder, objects=objects, scale=1)
                times.append(time.process_time() - start)
        plain, with_objects = min(times[::2]), min(times[1::2])
        figures = f"{plain:.1f}", f"{with_objects:.1f}", f"{with_objects / plain:.2f}"
        yield [task.runs.get(split, "CamVid, all 11 classes"), str(sum(result.objects.values())), *figures]


def _write_discs(count: int, with_objects: bool) -> tuple[int, float, float]:
    """Write a georeferenced scene of about so many discs, some touching, from made-up blocks."""
    side, probability = TILE * round(math.sqrt(count) * _SPACING / TILE), np.zeros((TILE, TILE), np.float32)
    for index, (x, y) in enumerate(np.mgrid[:TILE:_SPACING, :TILE:_SPACING].reshape(2, -1).T.tolist()):
        cv2.circle(probability, (x + 10, y + 10 + 16 * (index % 8 == 0)), 9, 1, -1)
    probability = cv2.GaussianBlur(probability, (0, 0), 1).clip(0.01, 0.99)
    doubt, classes = np.minimum(probability, 1 - probability), ["background", "disc"]
    arrays: dict[str, Any] = dict(labels=(probability > 0.5).astype(np.int16), confidence=1 - doubt, total=doubt)
    objects = ObjectSpec(classes, {1: Cleaning(split=True)}) if with_objects else None
    grid = Grid((side, side), rasterio.CRS.from_epsg(32640), rasterio.Affine(0.5, 0, 330_000, 0, -0.5, 2_780_000))
    with tempfile.TemporaryDirectory() as folder:
        start, spec = (
            time.process_time(),
            RunSpec(classes, [[0] * 3, [255] * 3], 0, outputs=["review"], objects=objects),
        )
        claim(run := RunFolder(Path(folder), spec), {Path("scene.tif"): "scene"}, overwrite=False)
        with run.writer("scene", RunImage("scene.tif", (side, side), grid=grid)) as writer:
            strip = {name: np.tile(values, side // TILE) for name, values in arrays.items()}
            for top in range(0, side, TILE):
                writer.add(Block(strip, top, 0))
        outcome = run.finish([writer.record], {}, run.limits_for([writer.record]))
        return outcome.objects.get("disc", 0), time.process_time() - start, gibibytes()


def in_one_scene() -> Rows:
    yield ["Objects in a scene", "Added CPU seconds", "Milliseconds each", "Peak GiB, without and with"]
    for count in (1_000, 10_000, 100_000):
        (_, plain, least), (found, seconds, peak) = (
            in_new_process(_write_discs, count, flag) for flag in (False, True)
        )
        yield [
            f"{found:,}",
            f"{seconds - plain:.1f}",
            f"{1000 * (seconds - plain) / found:.2f}",
            f"{least:.2f}, {peak:.2f}",
        ]
