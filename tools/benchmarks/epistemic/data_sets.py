"""Three disjoint pools of training images for each data set, and test images from other scenes if it has any."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from quality.data_sets import DUBAI, NUCLEI, POLYPS, RETINA, binary_labels, dubai_labels, pairs_in

POOLS, TEST_IMAGES, VOID = 3, 24, 255
CAMVID_CLASSES = tuple(
    ["sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian", "bicyclist"]
)
_FACADE_CLASSES = ("background", "facade", "window", "street", "vegetation", "car")
_CHIP, _SIDE = 252, 256


@dataclass(frozen=True)
class Example:
    """`scene` is its sequence or tile, and `labels` are class indices."""

    scene: str
    name: str
    picture: Image.Image
    labels: np.ndarray


#: The training images in their order within each scene, and the test images.
Split = tuple[list[Example], list[Example]]


def spread(examples: Sequence[Example], count: int) -> list[Example]:
    count = min(count, len(examples))
    return [examples[index * len(examples) // count] for index in range(count)]


def _polyps(data: Path) -> Split:
    examples = []
    for image, mask in pairs_in(data / "polyps/kvasir"):
        picture = Image.open(image).convert("RGB").resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
        examples.append(Example("kvasir", image.stem, picture, binary_labels(Image.open(mask), picture.size)))
    return examples[:300], examples[300:]


def _camvid(data: Path) -> Split:
    def frames(split: str) -> list[Example]:
        examples = []
        for image in sorted((data / "camvid" / split).iterdir()):
            labels = np.asarray(Image.open(data / f"camvid/{split}annot/{image.stem}.png"))
            labels = np.where(labels < len(CAMVID_CLASSES), labels, VOID)
            examples.append(Example(image.stem.split("_")[0], image.stem, Image.open(image).copy(), labels))
        return examples

    # The one test sequence that has no frame in the training set.
    return frames("train"), [frame for frame in frames("test") if frame.scene == "Seq05VD"]


def _dubai(data: Path) -> Split:
    split: Split = [], []
    for tile in range(1, 7):
        for image, mask in pairs_in(data / f"dubai/Tile {tile}"):
            picture = Image.open(image).convert("RGB")
            labels = dubai_labels(Image.open(mask), picture.size)
            for top, left in itertools.product(*(range(0, side - _CHIP + 1, _CHIP) for side in labels.shape)):
                chip, box = labels[top : top + _CHIP, left : left + _CHIP], (left, top, left + _CHIP, top + _CHIP)
                if (chip != VOID).mean() > 0.5:
                    name = f"tile{tile}_{image.stem}_{top}_{left}"
                    split[tile > 4].append(Example(f"tile{tile}", name, picture.crop(box), chip))
    return split


def _nuclei(data: Path) -> Split:
    split: Split = [], []
    for kind in ("fluorescence", "histology"):
        for index, (image, mask) in enumerate(pairs_in(data / "nuclei" / kind)):
            picture = Image.open(image).convert("RGB")
            labels = binary_labels(Image.open(mask), picture.size)[:_SIDE, :_SIDE]
            split[index % 5 == 0].append(
                Example(kind, image.stem, picture.crop((0, 0, labels.shape[1], len(labels))), labels)
            )
    return split


def _retina(data: Path) -> Split:
    examples, middle = [], (slice(112, 112 + _SIDE), slice(122, 122 + _SIDE))
    for image, mask in pairs_in(data / "retina"):
        picture = Image.open(image).convert("RGB").reduce(2)
        labels = binary_labels(Image.open(mask), picture.size)[middle]
        examples.append(Example("retina", image.stem, Image.fromarray(np.asarray(picture)[middle]), labels))
    # Each child's two eyes follow each other, and so share a pool.
    return examples[:18], examples[18:]


def _facades(data: Path) -> Split:
    folder, examples = data / "exports/coco/test", []
    coco = COCO(folder / "_annotations.coco.json")
    for image in coco.imgs.values():
        labels = np.zeros((image["height"], image["width"]), np.uint8)
        for shape in sorted(coco.imgToAnns[image["id"]], key=lambda shape: -shape["area"]):
            name = coco.cats[shape["category_id"]]["name"]
            if shape["segmentation"]:
                labels[coco.annToMask(shape) > 0] = _FACADE_CLASSES.index(name) if name in _FACADE_CLASSES else 0
        picture = Image.open(folder / image["file_name"]).convert("RGB").reduce(2)
        examples.append(Example("facades", f"{image['id']:03}", picture, labels[::2, ::2]))
    return examples[TEST_IMAGES - 1 :], examples[: TEST_IMAGES - 1]


@dataclass(frozen=True)
class DataSet:
    """`sizes` are the numbers of labelled images to compare."""

    name: str
    classes: tuple[str, ...]
    read: Callable[[Path], Split]
    sizes: tuple[int, ...]

    @functools.cache  # noqa: B019 (there are few, and they live as long as the process)
    def pools(self, data: Path) -> tuple[list[list[Example]], list[Example]]:
        """Each pool has its own stretch of every scene, so that neighbouring frames are not in two pools."""
        train, test = self.read(data)
        pools: list[list[Example]] = [[] for _ in range(POOLS)]
        for _, group in itertools.groupby(train, lambda example: example.scene):
            scene = list(group)
            for index, example in enumerate(scene):
                pools[index * POOLS // len(scene)].append(example)
        return pools, spread(test, TEST_IMAGES)


def save(examples: Sequence[Example], folder: Path) -> Path:
    """Write `images` and `masks`, unless they are there."""
    if not (folder / "masks").exists():
        for kind in ("images", "masks"):
            (folder / kind).mkdir(parents=True, exist_ok=True)
        for example in examples:
            example.picture.save(folder / f"images/{example.name}.png", compress_level=1)
            Image.fromarray(example.labels.astype(np.uint8)).save(folder / f"masks/{example.name}.png")
    return folder


DATA_SETS = {
    data_set.name: data_set
    for data_set in (
        DataSet("polyps", POLYPS.classes, _polyps, (5, 20, 40)),
        DataSet("camvid", CAMVID_CLASSES, _camvid, (5, 20, 40)),
        DataSet("dubai", DUBAI.classes, _dubai, (5, 20, 40)),
        DataSet("nuclei", NUCLEI.classes, _nuclei, (5, 20)),
        DataSet("facades", _FACADE_CLASSES, _facades, (5, 20)),
        DataSet("retina", RETINA.classes, _retina, (5,)),
    )
}
