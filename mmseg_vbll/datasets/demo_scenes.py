"""Generate the demo's street scenes, which have one region of noisy labels and one unknown object."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmseg_vbll.io.atomic import atomic_write

HEIGHT, WIDTH = 96, 160
PALETTE = {
    "sky": [70, 130, 180],
    "building": [70, 70, 70],
    "tree": [107, 142, 35],
    "grass": [152, 251, 152],
    "pavement": [244, 35, 232],
    "road": [128, 64, 128],
    "car": [0, 0, 142],
}
SKY, BUILDING, TREE, GRASS, PAVEMENT, ROAD, CAR = range(len(PALETTE))
_GRAVEL, _UNSEEN, _VOID = 100, 101, 255
_CAR_COLOURS = ((190, 35, 35), (35, 70, 170), (225, 225, 230), (150, 30, 40))

_Colour = tuple[int, int, int]
_Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Scene:
    """An H×W×3 RGB image, its H×W labels, and masks of the two regions where a model should be unsure."""

    image: np.ndarray
    labels: np.ndarray
    ambiguous: np.ndarray
    unseen: np.ndarray


class _Canvas:
    """Paints an image and its labels together."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.image, self.labels = Image.new("RGB", (WIDTH, HEIGHT)), Image.new("L", (WIDTH, HEIGHT))

    def paint(self, shape: str, box: _Box, colour: _Colour, label: int) -> None:
        tint = tuple(int(value) for value in np.clip(colour + self.rng.normal(0, 5, 3), 0, 255))
        for picture, fill in ((self.image, tint), (self.labels, label)):
            getattr(ImageDraw.Draw(picture), shape)(box, fill=fill)

    def between(self, low: int, high: int) -> int:
        return int(self.rng.integers(low, high))

    def building(self, left: int, right: int, ground: int) -> None:
        top, shade = self.between(4, ground - 14), self.between(-25, 25)
        self.paint("rectangle", (left, top, right, ground), (150 + shade, 115 + shade, 100 + shade), BUILDING)
        for x in range(left + 3, right - 4, 7):
            for y in range(top + 3, ground - 6, 8):
                self.paint("rectangle", (x, y, x + 2, y + 3), (60, 65, 85), BUILDING)

    def tree(self, x: int, ground: int) -> None:
        radius = self.between(7, 12)
        self.paint("rectangle", (x - 1, ground - 12, x + 2, ground + 2), (80, 55, 30), TREE)
        self.paint("ellipse", (x - radius, ground - 8 - 2 * radius, x + radius, ground - 8), (35, 95, 45), TREE)

    def car(self, x: int, y: int) -> None:
        colour = _CAR_COLOURS[self.between(0, len(_CAR_COLOURS))]
        self.paint("rectangle", (x + 6, y - 13, x + 21, y - 7), colour, CAR)
        self.paint("rectangle", (x + 8, y - 11, x + 19, y - 8), (150, 190, 205), CAR)
        self.paint("rectangle", (x, y - 7, x + 28, y - 1), colour, CAR)
        for wheel in (x + 3, x + 19):
            self.paint("ellipse", (wheel, y - 4, wheel + 6, y + 2), (20, 20, 20), CAR)

    def animal(self, x: int, y: int) -> None:
        colour = (240, 185, 30)
        self.paint("ellipse", (x, y - 20, x + 26, y - 7), colour, _UNSEEN)
        self.paint("ellipse", (x + 21, y - 27, x + 32, y - 16), colour, _UNSEEN)
        for leg in (x + 3, x + 9, x + 15, x + 21):
            self.paint("rectangle", (leg, y - 11, leg + 2, y), colour, _UNSEEN)
        for stripe in (x + 6, x + 12, x + 18):
            self.paint("rectangle", (stripe, y - 19, stripe + 1, y - 11), (40, 25, 10), _UNSEEN)


def draw_scene(rng: np.random.Generator, with_animal: bool) -> Scene:
    """Draw a street with a gravel patch, whose pixels are labelled grass or pavement by the toss of a coin.

    The animal belongs to no class, and is void in the labels.
    """
    canvas = _Canvas(rng)
    between = canvas.between
    horizon = between(36, 46)
    verge = horizon + between(12, 17)
    kerb = verge + between(7, 11)
    canvas.paint("rectangle", (0, 0, WIDTH, horizon), (150, 195, 235), SKY)
    left = between(-15, 10)
    while left < WIDTH:
        right = left + between(18, 38)
        canvas.building(left, right, horizon)
        left = right + between(1, 22)
    canvas.paint("rectangle", (0, horizon, WIDTH, verge), (100, 165, 75), GRASS)
    canvas.paint("rectangle", (0, verge, WIDTH, kerb), (185, 182, 178), PAVEMENT)
    canvas.paint("rectangle", (0, kerb, WIDTH, HEIGHT), (72, 72, 78), ROAD)
    for x in range(between(-20, 0), WIDTH, 24):
        canvas.paint("rectangle", (x, HEIGHT - 12, x + 11, HEIGHT - 11), (225, 225, 215), ROAD)
    x = between(0, WIDTH - 44)
    canvas.paint("ellipse", (x, horizon + 3, x + between(34, 52), kerb - 2), (172, 160, 115), _GRAVEL)
    for _ in range(between(1, 4)):
        canvas.tree(between(0, WIDTH), horizon)
    slots = [int(slot) * 40 + between(0, 8) for slot in rng.permutation(4)]
    for x in slots[: between(1, 4)]:
        canvas.car(x, between(kerb + 10, HEIGHT - 2))
    if with_animal:
        canvas.animal(slots[-1], between(HEIGHT - 6, HEIGHT - 1))

    labels = np.array(canvas.labels)
    ambiguous, unseen = labels == _GRAVEL, labels == _UNSEEN
    labels[ambiguous] = rng.choice([GRASS, PAVEMENT], ambiguous.sum())
    labels[unseen] = _VOID
    grain = rng.normal(0, 1, (HEIGHT, WIDTH, 1)) * np.where(ambiguous, 14, 4)[..., None]
    image = np.clip(np.asarray(canvas.image) * rng.uniform(0.85, 1.1) + grain, 0, 255).astype(np.uint8)
    return Scene(image, labels, ambiguous, unseen)


def write_scenes(root: Path, split: str, rng: np.random.Generator, count: int) -> dict[str, Scene]:
    """Write a split's images and masks, and return its scenes by name. Only 'test' has animals."""
    scenes = {f"scene_{index:03}": draw_scene(rng, with_animal=split == "test") for index in range(count)}
    for name, scene in scenes.items():
        for kind, values in dict(images=scene.image, masks=scene.labels).items():
            with atomic_write(root / kind / split / f"{name}.png") as file:
                Image.fromarray(values).save(file, "PNG")
    return scenes
