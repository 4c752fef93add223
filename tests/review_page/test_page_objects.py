"""Objects on the review page: their outlines, their gallery and their decisions."""

import io
import re
from urllib.parse import quote

import numpy as np
import pytest
import rasterio
from helpers import save_image
from object_helpers import disc_run, discs, planes_of, rows_of, write_run
from page_helpers import loaded, names, press, write_page
from PIL import Image
from playwright.sync_api import expect

from mmseg_vbll import apis
from mmseg_vbll.io.geotiff import Grid
from mmseg_vbll.objects.settings import Cleaning, ObjectSpec
from mmseg_vbll.runs import image_result
from mmseg_vbll.runs import page as page_module

OUTPUTS, ODD = ("labels", "review"), "<img src=x onerror=alert(1)> #2"
AS_PREDICTED = ObjectSpec(["background", ODD], {1: Cleaning(0, 1, 0)})


def shot(locator):
    return np.asarray(Image.open(io.BytesIO(locator.screenshot())).convert("RGB")).astype(int)


def cards(page):
    """Each card's image and object."""
    return list(zip(page.locator(".card small").all_text_contents(), names(page), strict=True))


def as_cards(rows):
    return [(row["name"], f"{row['class']} {row['object']}") for row in rows]


def least_sure_first(run):
    return sorted(rows_of(run / "objects.csv"), key=lambda row: float(row["confidence"]))


def ring_and_square():
    """48×64: a frame with a hole, and a square that is less sure."""
    probability = np.full((48, 64), 0.01)
    probability[8:32, 8:32], probability[16:24, 16:24], probability[36:44, 50:60] = 0.95, 0.01, 0.7
    return planes_of(probability)


@pytest.mark.parametrize("most_stroked", ["12_000", "3"])
def test_outlines_lie_on_the_objects_edges_in_a_subsampled_image(visit, tmp_path, monkeypatch, most_stroked):
    monkeypatch.setattr(image_result, "_VIEW_SIDE", 32)
    grid = Grid((48, 64), rasterio.CRS.from_epsg(32631), rasterio.Affine(2, 0, 500_000, 0, -2, 4_000_000))
    run = write_run(tmp_path, {ODD: ring_and_square()}, AS_PREDICTED, grid, outputs=["review"])
    # So few sides are then a crowd.
    html = (run / "index.html").read_text("utf-8")
    assert "STROKED = 12_000" in html
    (run / "index.html").write_text(html.replace("STROKED = 12_000", f"STROKED = {most_stroked}"), "utf-8")
    page = loaded(visit(run, f"layer=image&image={quote(ODD)}"))
    canvas = page.locator("#stage canvas")
    with_lines = shot(canvas)
    press(page, "h")
    lines = (with_lines != shot(canvas)).any(2)
    # A pixel is 15 wide on the screen.
    for across, edges in ((lines[300], [8, 16, 24, 32]), (lines[600], [50, 60]), (lines[:, 825], [36, 44])):
        distances = abs(np.flatnonzero(across)[:, None] + 0.5 - 15 * np.array(edges))
        assert distances.min(1).max() < 2 and distances.min(0).max() < 1
    assert not page.is_checked("#outlines")

    page.check("#outlines")
    chosen, pointed = page.locator("#objects-named span").all()
    page.mouse.click(15 * 50.2, 15 * 40)
    expect(chosen).to_have_text(re.compile(rf"^{re.escape(ODD)} 2 · 80 pixels, 320 m² · confidence 0\.\d+$"))
    page.mouse.move(15 * 15.8, 15 * 20)
    expect(pointed).to_contain_text(f"{ODD} 1 · 512 pixels")
    page.mouse.click(15 * 16.2, 15 * 20)
    expect(page.locator("#objects-named")).to_have_text("")


def test_a_card_shows_its_object_and_leads_to_it_and_back(visit, tmp_path):
    planes = {ODD: ring_and_square(), "empty": planes_of(np.full((48, 64), 0.01))}
    planes["one"] = planes_of(np.where(discs((48, 64), [(20, 30)]), 0.8, 0.01))
    run = write_run(tmp_path, planes, AS_PREDICTED, outputs=["review"])
    page, wanted = visit(run), as_cards(least_sure_first(run))
    page.click("#views :text('Objects')")
    assert cards(page) == wanted and page.inner_text("#count") == "3 of 3 objects"
    assert "only" not in page.inner_text("#meaning") and not page.is_visible("#decision")
    # The square of 10×8 pixels, at 10 times its size. It is light, and the rest is dark.
    crop = page.locator(".card canvas").nth(wanted.index((ODD, f"{ODD} 2")))
    page.wait_for_function("(c) => c.getContext('2d').getImageData(0, 0, 1, 1).data[3]", arg=crop.element_handle())
    row = np.reshape(crop.evaluate("(c) => [...c.getContext('2d').getImageData(0, 80, 160, 1).data]"), (-1, 4))
    assert np.flatnonzero(row[:, 0] - row[:, 2] > 100).tolist() == [29, 30, 129, 130]
    assert row[45:115, 2].min() > 150 and row[:20, 2].max() < 80

    page.locator(".card").first.focus()
    press(page, "Enter", "ArrowRight", "g")
    assert page.inner_text("#position") == "2 of 3" and page.inner_text("#name") == wanted[1][0]
    assert page.inner_text("#objects-named").startswith(f"{wanted[1][1]} ·")
    assert not page.is_visible("#marking") and page.text_content("#marked b") == "All marks: 0 good, 0 bad"
    page.reload()
    loaded(page).mouse.move(480, 360)
    middle = {"one": "At x 20, y 30", ODD: "At x 55, y 40"}[wanted[1][0]]
    expect(page.locator("#where")).to_have_text(middle)
    press(page, "Escape")
    expect(page.locator(".card:focus b")).to_have_text(wanted[1][1])
    assert cards(page) == wanted

    page.check("#reverse")
    assert cards(page) == wanted[::-1]
    (run / "review/one.js").unlink()
    page.fill("#search", "ONE")
    page.reload()
    expect(page.locator(".card .missing")).to_have_text("review/one.js is missing or damaged.")


def test_of_too_many_objects_the_gallery_holds_each_classs_ends(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "_MOST_LISTED_OBJECTS", 8)
    numbers = discs((40, 200), [(x, 20) for x in range(10, 200, 20)])
    planes = planes_of(np.where(numbers, 0.55 + 0.04 * numbers, 0.01))
    planes["labels"][numbers == 5] = 2
    spec = ObjectSpec(["background", "disc", "rare"], dict.fromkeys([1, 2], Cleaning(0, 1, 0)))
    run = write_run(tmp_path, dict(a=planes), spec)
    rows, page = least_sure_first(run), visit(run, "view=objects&class=1")
    common = [row for row in rows if row["class"] == "disc"]
    assert cards(page) == as_cards(common[:2] + common[-2:]) and page.inner_text("#count") == "4 of 10 objects"
    assert "only the 2 least sure and the 2 surest" in page.inner_text("#meaning")
    page.select_option("#class", label="rare")
    assert cards(page) == as_cards(row for row in rows if row["class"] == "rare") != []


def test_decisions_on_objects_alone_are_shown_but_not_in_an_audit(visit, tmp_path):
    run, truths = disc_run(tmp_path, 16, outputs=OUTPUTS)
    drawn = apis.pick(run, 10, "audit").names
    for name in drawn:
        save_image((truths[name] > 0).astype(np.uint8), tmp_path / "masks" / f"{name}.png")
    result = apis.decide(run, tmp_path / "masks", risk=0.2).objects
    page, rows = visit(run), rows_of(run / "objects.csv")
    assert result.accept and page.inner_text("#objects-decided p") == result.promise
    assert not any(page.is_visible(box) for box in ("#decided", "#outdated", "#audit"))
    for badge, word in (("verdict-bad", "false"), ("verdict-good", "real"), ("accept", "accept")):
        wanted = as_cards(row for row in rows if word in (row["decision"], row["verdict"]))
        assert page.inner_text(f"#objects-decided .{badge}").endswith(f": {len(wanted)}")
        page.click(f"#objects-decided .{badge}")
        assert sorted(cards(page)) == sorted(wanted) != []
        assert all(text.endswith(word) for text in page.locator(".card .badge").all_text_contents())
    page.click(".card")
    assert loaded(page).inner_text("#objects-named :first-child").endswith(" · accept")

    found = next(row for row in rows if row["verdict"])
    page = loaded(visit(run, f"show=audit&view=objects&image={found['name']}&object={found['object']}"))
    assert page.inner_text("#objects-named") == f"disc · {found['pixels']} pixels" and names(page) == drawn
    assert not re.search("confidence|judged|accept", page.inner_text("body"))
    # The grey picture and the red class have no blue or green line on them.
    press(page, "1", "f")
    red, green, blue = shot(page.locator("#stage canvas")).transpose(2, 0, 1)
    assert (np.maximum(green, blue) - red).max() < 20


def test_a_run_without_objects_shows_nothing_of_them(visit, tmp_path):
    page = loaded(visit(write_page(tmp_path), "view=objects&image=i0&object=1"))
    press(page, "h")
    assert not re.search("object|outline", page.inner_text("body"), re.I) and page.is_visible("#marking")
