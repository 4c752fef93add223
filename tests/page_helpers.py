"""Review pages with known values, and reading them in a browser."""

import functools
import io
import json

import numpy as np
from PIL import Image

from mmseg_vbll.runs.page import planes_script, render_page, thumbnail
from mmseg_vbll.runs.value_counts import count_values, merge_counts

PALETTE = [[0, 0, 0], [0, 200, 0]]
NAMES = [f"i{index}" for index in range(8)]
COLUMNS = ["review_rank", "mistake_rank", "expected_dice", "unfamiliar", "error_rate"]


def planes_of(index, top=0.64):
    """48×64. The entropy rises to the right, to `top` in even images and half of it in odd ones.

    The last 16 columns are wrong.
    """
    columns = np.tile(np.arange(64), (48, 1))
    total = ((columns + 0.5) / 64 * top / (1 + index % 2)).astype(np.float32)
    return dict(labels=(columns >= 32) * 1, truth=(columns // 16 == 2) * 1, total=total, confidence=1 - total / 2)


@functools.cache
def _image_files(top, is_odd):
    """The script, the thumbnail and the counts of a red photograph."""
    picture, planes = np.full((48, 64, 3), (230, 50, 60), np.uint8), planes_of(is_odd, top)
    return planes_script(picture, planes), thumbnail(picture, planes, PALETTE), count_values(planes, 2)


def write_page(folder, names=NAMES, top=0.64, pictures=True, **entries):
    """A run in which expected Dice rises, every third image is unfamiliar, and two masks are ranked."""
    counts = []
    (folder / "review" if pictures else folder).mkdir(parents=True, exist_ok=True)
    for index, name in enumerate(names if pictures else ()):
        script, jpeg, image_counts = _image_files(top, index % 2)
        (folder / f"review/{name}.js").write_text(script)
        (folder / f"review/{name}.jpg").write_bytes(jpeg)
        counts.append(image_counts)
    images = [
        (
            name,
            [48, 64],
            [index + 1, {5: 1, 2: 2}.get(index), index / len(names), index % 3 == 0, 0.25],
            [[0, 0.5, 0.1, None], [1, 0.5, 0.2, 1 - index / len(names)]][: 1 + index % 2],
        )
        for index, name in enumerate(names)
    ]
    run = dict(images=images, georeferenced=[], columns=COLUMNS, meanings={}, failed=[], metrics=None)
    run |= dict(outputs=["review"] * pictures, id="one", counts=merge_counts(counts, [48 * 64] * len(counts)))
    (folder / "index.html").write_text(render_page(run | entries, ["road", "hole"], PALETTE, {}), "utf-8")
    return folder


def write_decisions(folder, **entries):
    content = dict(version=1, promise=None, warnings=[], audit=[], accept=[], review=[], audited=[], dice={})
    (folder / "decisions.js").write_text(f"document.currentScript.content = {json.dumps(content | entries)};\n")


def middle_of(page, selector):
    box = page.locator(selector).first.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def names(page):
    return page.locator(".card b").all_text_contents()


def loaded(page):
    page.wait_for_selector("#viewer[aria-busy=false]", state="attached")
    return page


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        loaded(page)


def rows_of(page, table):
    return {title: cells for title, *cells in (line.split("\t") for line in page.inner_text(table).splitlines())}


def on_screen(page):
    """The canvas is 960×720, so each of the image's 64×48 pixels is a block of 15."""
    return np.asarray(Image.open(io.BytesIO(page.locator("canvas").screenshot())).convert("RGB"))[7::15, 7::15]
