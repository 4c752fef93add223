"""A finished run of made-up predictions, whose doubt tells how far each lies from the truth."""

import numpy as np
from helpers import save_image

from mmseg_vbll.runs.folder import OutputFolder

CLASSES, PALETTE, SIZE = ["background", "disc"], [[0, 0, 0], [255, 0, 0]], (24, 32)


def _square(left, side):
    mask = np.zeros(SIZE, np.uint8)
    mask[4 : 4 + side, left : left + side] = 1
    return mask


def made_up_run(
    root, names, seed=0, values=None, pictures=None, grid=None, overwrite=False, classes=CLASSES, **model
):
    """Writes images/, truth/ and run/. About a third of the predictions miss. Returns the truth and the labels."""
    rng, truths, predictions = np.random.default_rng(seed), {}, {}
    folder = OutputFolder(
        root / "run",
        classes,
        PALETTE,
        dict(command="predict", checkpoint="a.pth"),
        ["labels"],
        False,
        "f",
        values,
        **model,
    )
    folder.files.run["model"] = "model"
    folder.root.mkdir(parents=True, exist_ok=True)
    folder.files.claim({name: str(root / "images" / f"{name}.png") for name in names}, overwrite)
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
        records.append(folder.write(name, f"{name}.png", arrays, picture, grid=grid, sampled_probs=probs))
        predictions[name] = labels
    folder.finish(records, {}, folder.limits_for(records))
    return truths, predictions
