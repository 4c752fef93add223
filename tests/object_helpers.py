"""Runs with objects, from made-up predictions of discs."""

import csv

import cv2
import numpy as np
from helpers import save_image

from mmseg_vbll.objects.settings import Cleaning, ObjectSpec
from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_writer import RunImage
from mmseg_vbll.runs.spec import RunSpec

CLASSES, PALETTE = ["background", "disc"], [[0, 0, 0], [255, 0, 0]]
DISCS = ObjectSpec(CLASSES, {1: Cleaning(0.5, 10, 10, split=True)})


def rows_of(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def discs(size, centres, radius=6):
    """H×W, with a number from 1 on each disc. The centres are x and y."""
    numbers = np.zeros(size, np.uint16)
    for number, centre in enumerate(centres, 1):
        cv2.circle(numbers, tuple(map(int, centre)), radius, number, -1)
    return numbers


def planes_of(probability):
    """The labels and maps of a model of two classes."""
    probability = np.asarray(probability, np.float32)
    doubt = np.minimum(probability, 1 - probability)
    maps = dict(confidence=1 - doubt, total=doubt, aleatoric=doubt / 2, epistemic=doubt / 2)
    return maps | dict(labels=(probability > 0.5).astype(np.int16))


def disc_scene(rng, size=(64, 96)):
    """The true discs, and the probability from a model that misses some and is less sure of those it invents."""
    rows, columns = np.mgrid[12 : size[0] - 8 : 20, 12 : size[1] - 8 : 20]
    places = np.column_stack([columns.ravel(), rows.ravel()]) + rng.integers(-2, 3, (rows.size, 2))
    kinds = rng.choice(["none", "found", "missed", "invented"], len(places), p=[0.4, 0.48, 0.04, 0.08])
    found, invented = (discs(size, places[kinds == kind]) > 0 for kind in ("found", "invented"))
    probability = np.select([found, invented], [rng.uniform(0.85, 0.99), rng.uniform(0.55, 0.7)], 0.01)
    return discs(size, places[np.isin(kinds, ["found", "missed"])]), probability


def write_run(root, planes, spec=DISCS, grid=None, block=None, outputs=("labels",), **fields):
    """Writes images/ and run/ from each name's planes, in blocks of the given rows and columns."""
    settings = dict(command="predict", checkpoint="a.pth")
    fields = dict(background=0, background_is_stated=True, model="model", fingerprint="f") | fields
    classes = list(spec.classes) if spec else CLASSES
    palette = [*PALETTE, [0, 255, 0]][: len(classes)]
    run = RunFolder(
        root / "run", RunSpec(classes, palette, outputs=outputs, settings=settings, objects=spec, **fields)
    )
    sources = {name: root / "images" / f"{name}.{'tif' if grid else 'png'}" for name in planes}
    claim(run, {path: name for name, path in sources.items()}, overwrite=True)
    records = []
    for name, arrays in planes.items():
        size = arrays["labels"].shape
        picture = np.repeat(40 + 150 * (arrays["labels"] > 0)[..., None], 3, 2).astype(np.uint8)
        if not sources[name].exists():
            save_image(picture, sources[name])
        with run.writer(name, RunImage(str(sources[name]), size, picture, grid)) as writer:
            height, width = block or size
            for top, left in np.mgrid[: size[0] : height, : size[1] : width].reshape(2, -1).T.tolist():
                part = {key: values[top : top + height, left : left + width] for key, values in arrays.items()}
                probs = np.eye(len(classes), dtype=np.float32)[:, part["labels"]]
                writer.add(Block(part, top, left, part.pop("valid", None), probs))
        records.append(writer.record)
    run.finish(records, {}, run.limits_for(records))
    return root / "run"


def disc_run(root, count=30, seed=0, **options):
    """Returns the run's folder, and each image's true discs. truth/ has them as plain masks."""
    rng = np.random.default_rng(seed)
    scenes = {f"dish_{index:02}": disc_scene(rng) for index in range(count)}
    for name, (truth, _) in scenes.items():
        save_image((truth > 0).astype(np.uint8), root / "truth" / f"{name}.png")
    run = write_run(root, {name: planes_of(probability) for name, (_, probability) in scenes.items()}, **options)
    return run, {name: truth for name, (truth, _) in scenes.items()}
