"""The files that a user of the second release has. `make` runs with that release's code and test helpers."""

import json

import numpy as np
import stored_training
from dinov2_helpers import save_tiny_dinov2, short_fits
from folder_helpers import write_pairs
from helpers import save_image
from raster_helpers import write_scenes

from mmseg_vbll import apis

#: `flipped` has its background second, which that release took for the class to score.
MODELS = dict(
    usual=dict(classes=["tissue=0", "polyp=255"]), flipped=dict(classes=["polyp=255", "tissue=0"]), scenes={}
)


def model(root, name):
    return root / name / "config.py", root / name / "model.pth"


def images(root, name):
    return root / ("geotiffs" if name == "scenes" else "pairs") / "images"


def predict(root, name, out, **options):
    return apis.predict(*model(root, name), images(root, name), out, outputs=["labels"], **options)


def make(root):
    stored_training.make(root)
    save_tiny_dinov2(root / "dinov2")
    # The models learn these masks by heart, so the audit's are shifted.
    for index, (name, labels) in enumerate(write_pairs(root / "pairs", values=(0, 255), count=24).items()):
        save_image(np.roll(labels * np.uint8(255), 1 if index % 6 else 8, 1), root / f"truth/{name}.png")
    write_scenes(root / "geotiffs")
    for name, options in MODELS.items():
        apis.init(images(root, name).parent, root / f"{name}.py", backbone=str(root / "dinov2"), **options)
        with short_fits(decoder_steps=20):
            apis.fit(root / f"{name}.py", None, root / name)
        predict(root, name, run := root / name / "run")
        np.savez(
            root / name / "maps.npz", **apis.Inferencer(*model(root, name))(min(images(root, name).iterdir()))
        )
        if name != "scenes":
            apis.pick(run, 12, "audit", root / name / "drafts")
            result = apis.decide(run, root / "truth", 0.7, 0.5)
            (root / name / "decided.json").write_text(json.dumps([result.audited, result.accept, result.bad]))
