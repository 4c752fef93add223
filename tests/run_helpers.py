"""Runs of made-up predictions."""

from pathlib import Path

import numpy as np
from helpers import save_image

from mmseg_vbll.runs.block import Block
from mmseg_vbll.runs.continuing import claim
from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.image_writer import RunImage
from mmseg_vbll.runs.spec import RunSpec

CLASSES, PALETTE, SIZE = ["background", "disc"], [[0, 0, 0], [255, 0, 0]], (24, 32)


def new_run(root, classes, palette, **fields):
    run = RunFolder(root, RunSpec(classes, palette, **fields))
    claim(run, {Path("a.tif"): "a"}, overwrite=True)
    return run


def write_image(run, name, arrays, picture=None, grid=None, stamp=(), **block):
    """Writes the image as one block, and returns its record."""
    with run.writer(name, RunImage(f"{name}.png", arrays["total"].shape, picture, grid, stamp)) as writer:
        writer.add(Block(arrays, **block))
    return writer.record


def _square(left, side):
    mask = np.zeros(SIZE, np.uint8)
    mask[4 : 4 + side, left : left + side] = 1
    return mask


def made_up_run(
    root,
    names,
    seed=0,
    values=None,
    pictures=None,
    grid=None,
    overwrite=False,
    classes=CLASSES,
    meta=(),
    zero=None,
):
    """Writes images/, truth/ and run/. Returns the truth and the labels.

    About a third of the predictions miss, and their doubt tells so.
    """
    rng, truths, predictions = np.random.default_rng(seed), {}, {}
    spec = RunSpec.of(
        dict(meta, classes=classes, palette=PALETTE),
        zero,
        outputs=["labels"],
        label_values=values,
        settings=dict(command="predict", checkpoint="a.pth"),
        model="model",
        fingerprint="f",
    )
    folder = RunFolder(root / "run", spec)
    claim(folder, {root / "images" / f"{name}.png": name for name in names}, overwrite)
    records = []
    for index, name in enumerate(names):
        side, misses = rng.integers(8, 14), rng.random() < 0.3
        truths[name], labels = _square(2, side), _square(2 + (side - 1 if misses else 1), side)
        confidence = np.where(labels, rng.uniform(0.55, 0.75) if misses else rng.uniform(0.7, 0.99), 0.999)
        doubt = (1 - confidence).astype(np.float32)
        arrays = dict(labels=labels, confidence=1 - doubt, total=doubt, aleatoric=doubt / 2, epistemic=doubt / 2)
        probs = np.stack([np.where(labels, doubt, 1 - doubt), np.where(labels, 1 - doubt, doubt)])
        picture = rng.integers(0, 256, (*SIZE, 3), np.uint8) if pictures is None else pictures[index]
        save_image(picture, root / "images" / f"{name}.png")
        save_image(truths[name], root / "truth" / f"{name}.png")
        records.append(write_image(folder, name, arrays, picture, grid, sampled_probs=probs))
        predictions[name] = labels
    folder.finish(records, {}, folder.limits_for(records))
    return truths, predictions
