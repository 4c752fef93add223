"""The review page, from file:// in headless Chromium."""

import shutil

import numpy as np
import pytest
import torch
from helpers import CHROMIUM, table_of
from page_helpers import names, on_screen, press, rows_of
from PIL import Image
from playwright.sync_api import expect
from run_helpers import new_run, write_image

from mmseg_vbll.apis import predict

ODD = "=1+1 <img src=x onerror=alert(1)> é #2 %41?"
ODD_CLASS = "</script><b>=sky & /* scripts */"
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on the PATH")


@pytest.fixture(scope="module")
def out(trained, data_root, tmp_path_factory):
    root = tmp_path_factory.mktemp("page")
    for kind in ("test", "testannot"):
        (shutil.copytree(data_root / kind, root / kind) / "0.png").rename(root / kind / f"{ODD}.png")
    (root / "test/<i>empty.png").touch()
    saved = torch.load(trained.checkpoint, weights_only=True)
    saved["meta"]["dataset_meta"]["classes"] = [f"{ODD_CLASS}{index}" for index in range(11)]
    torch.save(saved, root / "model.pth")
    outputs = ["labels", "maps", "review"]
    predict(
        trained.config, root / "model.pth", root / "test", root / "out", labels=root / "testannot", outputs=outputs
    )
    return root / "out"


def column(out, name):
    return {key.removeprefix("'"): float(row[name]) for key, row in table_of(out).items()}


def open_odd(page):
    page.locator(".card", has_text=ODD).click()
    page.wait_for_selector("#viewer[aria-busy=false]")


def test_the_gallery_sorts_and_filters(visit, out):
    page, errors, novelty = visit(out), column(out, "error_rate"), column(out, "mean_novelty")
    assert names(page) == list(errors)
    page.select_option("#sort", "error_rate")
    assert names(page) == sorted(errors, key=errors.get, reverse=True)
    page.select_option("#sort", "mean_novelty")
    page.check("#reverse")
    assert names(page) == sorted(novelty, key=novelty.get)
    page.select_option("#filter", "mean_novelty")
    page.fill("#least", str(np.mean(sorted(novelty.values())[:2])))
    assert names(page) == sorted(novelty, key=novelty.get)[1:]
    page.fill("#least", "")
    page.fill("#search", "É #")
    assert names(page) == [ODD]
    page.fill("#search", "")

    label = int(np.bincount(np.asarray(Image.open(out / "labels/1.png")).ravel()).argmax())
    shares = column(out, f"share_{ODD_CLASS}{label}")
    page.select_option("#class", str(label))
    page.select_option("#sort", "share")
    assert [shares[name] for name in names(page)] == sorted(shares[name] for name in names(page)) != []


def test_names_stay_text_and_every_file_is_found(visit, out):
    page = visit(out)
    page.click("#metrics summary")
    open_odd(page)
    press(page, "2")
    assert ODD_CLASS in page.inner_text("#legend") and page.inner_text("#name") == ODD
    assert "<i>empty.png" in page.text_content("#failed") and ODD_CLASS in page.text_content("#metrics")
    page.wait_for_function("[...document.images].every((image) => image.naturalWidth)")
    assert page.locator("img").count() == 5
    assert not any(cell.startswith("=") for row in table_of(out).values() for cell in (*row, *row.values()))


def test_the_viewer_shows_the_stored_values(visit, out, data_root):
    page, maps = visit(out), np.load(out / f"maps/{ODD}.npz")
    labels, mask = Image.open(out / f"labels/{ODD}.png"), np.asarray(Image.open(data_root / "testannot/0.png"))
    open_odd(page)
    press(page, "p", "p", "p")
    wrong = (np.asarray(labels) != mask) & (mask != 11)
    assert np.array_equal((on_screen(page) == (255, 40, 60)).all(2), wrong)
    press(page, "2")
    assert np.array_equal(on_screen(page), labels.convert("RGB"))

    page.mouse.move(15 * 50 + 7, 15 * 10 + 7)
    page.mouse.wheel(0, -100)
    page.mouse.move(15 * 50 + 8, 15 * 10 + 8)
    expect(page.locator("#where")).to_have_text("At x 50, y 10")
    shown = dict(line.split("\t") for line in page.inner_text("#values").splitlines() if line)
    assert shown["Prediction"] == f"{ODD_CLASS}{np.asarray(labels)[10, 50]}"
    for title, value in shown.items():
        if (values := maps.get(title.split()[0].lower())) is not None:
            assert float(value) == pytest.approx(
                values[10, 50], abs=float(np.ptp(values) + abs(values[10, 50])) / 200
            )
    assert not np.array_equal(on_screen(page), labels.convert("RGB"))


def test_the_threshold_marks_the_pixels_that_it_would_reject(visit, out):
    page, novelty = visit(out), np.load(out / f"maps/{ODD}.npz")["novelty"]
    open_odd(page)
    press(page, "9", *"o" * 7)
    before, step = on_screen(page), int(np.clip(50 * np.quantile(novelty, 0.8), 0, 199))
    page.fill("#threshold", str(step))
    marked, clear = (on_screen(page) != before).any(2), abs(novelty - step / 50) > np.ptp(novelty) / 255
    assert 0 < marked.mean() < 1 and np.array_equal(marked[clear], (novelty > step / 50)[clear])
    assert rows_of(page, "#rejected")[f"Rejected: above {step / 50:g}"][0] == f"{marked.mean():.1%}"


def test_it_works_from_the_keyboard(visit, out):
    page = visit(out)
    order = names(page)
    for key in ("ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    press(page, "Enter", "ArrowRight", "5", "+", "d", ",")
    assert (
        page.inner_text("#name") == order[2]
        and page.inner_text("#layers [aria-pressed=true]") == "5 Total entropy"
    )
    assert page.inner_text("#where") == "At x 33, y 24" and "Rejected: above" in page.inner_text("#rejected")
    press(page, "Escape")
    expect(page.locator(".card:focus b")).to_have_text(order[2])
    page.keyboard.press("/")
    expect(page.locator("#search")).to_be_focused()


def test_pixels_with_no_data_are_named_and_never_counted(visit, tmp_path):
    folder = new_run(tmp_path, ["a", "b"], [[0, 0, 0], [9, 9, 9]], outputs=["review"])
    # Of the 20 columns with data, 5 are in doubt.
    columns = np.tile(np.arange(64), (48, 1))
    total = np.where(columns < 5, 0.69, 0).astype(np.float32)
    arrays = dict(total=total, confidence=1 - total / 2, labels=0 * columns)
    folder.finish([write_image(folder, "scene", arrays, valid=columns < 20)], {}, {})
    page = visit(tmp_path)
    page.locator(".card").click()
    expect(page.locator("#rejected td").nth(1)).to_have_text("0.0%")
    for _ in range(10):
        page.keyboard.press(",")
    expect(page.locator("#rejected td").nth(1)).to_have_text("25.0%")
    page.locator("#stage canvas").hover()
    expect(page.locator("#values")).to_contain_text("no data")
