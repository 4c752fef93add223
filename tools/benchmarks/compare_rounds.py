"""What strokes add to a few whole masks, and how well they add a class. Prints mIoU on other images."""

import argparse
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from scipy import ndimage

from epistemic.data_sets import CAMVID_CLASSES, DATA_SETS, VOID, Example, save, spread
from epistemic.models import frozen
from mmseg_vbll import apis
from mmseg_vbll.fitting import strokes
from mmseg_vbll.fitting.feature_cache import cached_features
from mmseg_vbll.fitting.labelled_images import LabelledImages
from mmseg_vbll.io.annotations.answers import Journal, Stroke

# In pixels: the longest stroke, and how far it stays from other classes.
_LENGTH, _MARGIN = 40, 3
_KEPT_CLASSES = ("background", "road", "sky", "tree", "car")


def paint(examples: Sequence[Example], classes: dict[int, str], root: Path) -> Path:
    """Write answers with one straight stroke, 3 pixels wide, at a random place in each class of each image."""
    if not (journal := Journal(root / "answers")).classes:
        journal.set_images(save(examples, root) / "images")
        random = np.random.default_rng(0)
        for label, (value, name) in enumerate(classes.items()):
            journal.set_class(label, name, (20 * value, 99, 200))
            for example in examples:
                inside = ndimage.binary_erosion(example.labels == value, iterations=_MARGIN)
                if inside.any():
                    y, x = random.choice(np.argwhere(inside))
                    length = np.cumprod(inside[y, x : x + _LENGTH]).sum()
                    points = [(x, y), (x + length - 1, y)]
                    journal.add(Stroke(f"{example.name}.png", example.labels.shape, label, points, radius=1))
    return root / "answers"


def ious(model: Path, test: Sequence[Example], count: int) -> np.ndarray:
    predict, confusion = apis.Inferencer(model / "config.py", model / "model.pth"), np.zeros((count, count))
    with cached_features():
        for example in test:
            known = example.labels != VOID
            pairs = (
                count * example.labels[known].astype(int) + predict(np.asarray(example.picture))["labels"][known]
            )
            confusion += np.bincount(pairs, minlength=count * count).reshape(count, count)
    return 100 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1) - confusion.diagonal()).clip(1)


def added(model: Path, labels: Path, out: Path, ablation: AbstractContextManager | None = None) -> Path:
    if not (out / "model.pth").exists():
        with ablation or nullcontext():
            apis.fit(model, None, out, add=labels)
    return out


def strokes_beside_masks(name: str, data: Path, work: Path, seed: int) -> None:
    (pools, test), classes = DATA_SETS[name].pools(data), DATA_SETS[name].classes
    whole, root = spread(pools[seed], 5), work / name / f"strokes-{seed}"
    others = [example for example in spread(pools[seed], 20) if example.name not in {e.name for e in whole}]
    save(whole, root / "data")
    first, answers = frozen(classes, root).config.parent, paint(others, dict(enumerate(classes)), root / "painted")
    by_pixel = mock.patch.object(strokes, "STROKES_PER_MASK", math.inf)
    models = {
        "5 whole masks": first,
        f"and strokes on {len(others)} more images": added(first, answers, root / "added"),
        "the same, weighted by pixel": added(first, answers, root / "by-pixel", by_pixel),
    }
    for title, model in models.items():
        print(f"{name}, {title}: {ious(model, test, len(classes)).mean():.1f}", flush=True)


def new_class(data: Path, work: Path, seed: int) -> None:
    """The first masks call cars background."""

    def with_classes(examples: Sequence[Example], names: Sequence[str]) -> list[Example]:
        table = np.zeros(256, np.uint8)
        table[[VOID, *map(CAMVID_CLASSES.index, names[1:])]] = [VOID, *range(1, len(names))]
        return [replace(example, labels=table[example.labels]) for example in examples]

    (pools, test), root = DATA_SETS["camvid"].pools(data), work / "camvid" / f"new-class-{seed}"
    examples, test = spread(pools[seed], 20), with_classes(test, _KEPT_CLASSES)
    save(with_classes(examples, _KEPT_CLASSES[:-1]), root / "data")
    first = frozen(_KEPT_CLASSES[:-1], root).config.parent
    with_cars = [
        example for example in with_classes(examples, _KEPT_CLASSES) if (example.labels == 4).mean() > 0.01
    ]
    answers = paint(spread(with_cars, 5), {4: "car"}, root / "painted")
    trusting = mock.patch.object(LabelledImages, "unlisted_classes", lambda images: [()] * len(images))
    models = {
        "20 masks with no cars": first,
        "and five strokes on cars": added(first, answers, root / "added"),
        "the same, trusting the background": added(first, answers, root / "trusting", trusting),
    }
    for title, model in models.items():
        scores = zip(_KEPT_CLASSES, ious(model, test, len(_KEPT_CLASSES)), strict=True)
        print(f"camvid, {title}: {', '.join(f'{name} {iou:.1f}' for name, iou in scores)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with polyps and camvid")
    parser.add_argument("work", type=Path, help="where models are kept. A run can be resumed")
    parser.add_argument("--parts", nargs="+", default=["polyps", "camvid", "new-class"])
    parser.add_argument("--seed", type=int, choices=range(3), default=0, help="which third of the training images")
    options = parser.parse_args()
    for part in options.parts:
        if part == "new-class":
            new_class(options.data, options.work, options.seed)
        else:
            strokes_beside_masks(part, options.data, options.work, options.seed)


if __name__ == "__main__":
    main()
