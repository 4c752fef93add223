"""The files that the review page loads for each image: a thumbnail, and a script with its planes.

A plane is an H×W array of labels or of a map, subsampled if the image is large.
"""

import base64
import io
import json
from collections.abc import Mapping, Sequence

import cv2
import imagecodecs
import numpy as np
from matplotlib import colormaps
from PIL import Image

from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.overlays import with_outlines

_THUMBNAIL = 200, 150
ERROR_COLOUR = 255, 40, 60


def _size(planes: Mapping[str, np.ndarray]) -> tuple[int, int]:
    height, width = next(iter(planes.values())).shape
    return width, height


def _jpeg(picture: np.ndarray, quality: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(picture).save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def _packed(name: str, values: np.ndarray) -> dict:
    """Compress a plane. A map is quantised to bytes: value = first + (last − first)·(code/255)^power."""
    if values.dtype.kind != "f":
        codes, about = values.astype("<u2"), {}
    else:
        # The page leaves out NaN by the plane `valid`.
        if (holes := np.isnan(values)).any():
            values = np.where(holes, 0 if holes.all() else np.nanmin(values), values)
        first, last = float(values.min()), float(values.max())
        first, last = (last, first) if name in MAPS and MAPS[name].low_is_uncertain else (first, last)
        shares = values - first
        shares /= last - first or 1
        # Most maps crowd at their certain end, where squaring gives finer steps.
        power = 2 if shares.mean() < 1 / 3 else 1
        codes = cv2.convertScaleAbs(shares if power == 1 else np.sqrt(shares, out=shares), alpha=255)
        # Differences from the row above compress to about half.
        codes, about = np.diff(codes, axis=0, prepend=np.uint8(0)), dict(first=first, last=last, power=power)
    return about | dict(codes=base64.b64encode(imagecodecs.deflate_encode(codes.tobytes(), level=1)).decode())


def planes_script(picture: np.ndarray, planes: Mapping[str, np.ndarray]) -> str:
    """A script, since a page on file:// may neither fetch a file nor read an image's pixels."""
    width, height = _size(planes)
    content = dict(
        width=width,
        height=height,
        picture=base64.b64encode(_jpeg(picture, 90)).decode(),
        planes={name: _packed(name, values) for name, values in planes.items()},
    )
    return f"document.currentScript.content = {json.dumps(content)};\n"


def with_errors(picture: np.ndarray, labels: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """The picture in grey, and its wrong pixels in red. `truth` marks void with `classes`."""
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None]
    return np.where(((labels != truth) & (truth < classes))[..., None], np.array(ERROR_COLOUR, np.uint8), grey)


def thumbnail(picture: np.ndarray, planes: Mapping[str, np.ndarray], palette: Sequence[Sequence[int]]) -> bytes:
    """A JPEG of the image, its prediction, and its errors or else its uncertainty."""
    width, height = _size(planes)
    scale = min(_THUMBNAIL[0] / width, _THUMBNAIL[1] / height)
    size = max(round(width * scale), 1), max(round(height * scale), 1)

    def shrunk(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, size, interpolation=cv2.INTER_AREA)

    def heat(values: np.ndarray, colours: str) -> np.ndarray:
        small = shrunk(values)
        return np.where(np.isnan(small)[..., None], backdrop, colormaps[colours](small, bytes=True)[..., :3])

    backdrop = shrunk(picture)
    if "depth" in planes:
        depth, spread = planes["depth"], np.hypot(planes["aleatoric_std"], planes["epistemic_std"])
        others = [
            heat(depth / np.fmax.reduce(depth, None), "turbo"),
            heat(spread / np.fmax.reduce(spread, None), "magma"),
        ]
    else:
        labels = cv2.resize(planes["labels"].astype(np.uint16), size, interpolation=cv2.INTER_NEAREST_EXACT)
        others = [with_outlines(backdrop, labels, palette)]
        if "truth" in planes:
            others.append(shrunk(with_errors(picture, planes["labels"], planes["truth"], len(palette))))
        else:
            others.append(heat((1 - planes["confidence"]) / min(1 - 1 / len(palette), 0.7), "magma"))
    return _jpeg(np.hstack([backdrop, *others]), 80)
