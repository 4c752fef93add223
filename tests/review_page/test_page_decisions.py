"""Decisions and marks on the review page."""

import codecs
import csv
import io
import os
import random
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import table_of
from page_helpers import NAMES, loaded, middle_of, names, on_screen, press, write_decisions, write_page
from playwright.sync_api import expect
from run_helpers import made_up_run

from mmseg_vbll import apis
from mmseg_vbll.cli import main
from mmseg_vbll.io.tables import as_text


def downloaded(page, button):
    with page.expect_download() as download:
        page.click(button)
    content = Path(download.value.path()).read_bytes()
    header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
    assert content.startswith(codecs.BOM_UTF8) and header == ["name", "mark", "model"]
    assert {model for _, _, model in rows} == {"mone"}
    return {name: mark for name, mark, _ in rows}


def test_decisions_are_shown_filtered_by_and_read_afresh(visit, tmp_path):
    page = visit(write_page(tmp_path, warning="Unlike <b>training</b>."))
    assert names(page) == NAMES and page.inner_text("#warnings") == "Unlike <b>training</b>."
    assert not page.is_visible("#promise") and not page.is_visible("#audit")

    decided = dict(accept=NAMES[4:], review=NAMES[1:4], audited=["i0", "gone"], dice=dict(i0=0.25))
    write_decisions(tmp_path, promise="At most <i>10%", warnings=["Not <i>random."], **decided)
    page.reload()
    assert not page.is_visible("#promise") and "Not <i>random." in page.inner_text("#outdated")
    assert page.inner_text("#outdated code") == "mmseg-vbll decide RUN --labels audit.csv"
    write_decisions(tmp_path, promise="At most <i>10%", **decided)
    page.reload()
    assert page.inner_text("#promise") == "At most <i>10%" and not page.is_visible("#outdated")
    facts = page.locator(".card").first.locator(".facts span").all_text_contents()
    assert facts == ["audited, Dice 0.250", "unfamiliar", "expected Dice 0"]
    assert page.locator("#decided button").all_text_contents() == ["Accept: 4", "Review: 3", "Audited: 1"]
    page.click("#decided .accept")
    assert names(page) == NAMES[4:] and page.input_value("#show") == "accept"
    page.check("#unfamiliar")
    assert names(page) == ["i6"]

    write_decisions(tmp_path, promise="At most 10%", review=NAMES[1:], audited=["i0"])
    page.reload()
    assert names(page) == [] and page.inner_text("#promise").startswith("No image can be accepted")
    write_decisions(tmp_path, accept=["i3"], version=2)
    page.reload()
    assert names(page) == [] and "newer mmseg-vbll" in page.inner_text("#warnings")


def test_an_audit_is_marked_by_key_across_a_reload(visit, tmp_path):
    order = ["i4", "i1", "i5", "i3", "i2"]
    write_decisions(write_page(tmp_path), audit=order)
    page = loaded(visit(tmp_path, "image=i0&sort=expected_dice&search=i0&limit.total=0.1&layer=errors"))
    press(page, "b", "Escape")
    page.click("#start-audit")
    assert names(loaded(page)) == order
    assert page.inner_text("#layers [aria-pressed=true]") == "2 Prediction"
    assert not re.search("Dice|Mask|Errors|Wrong|Rejected|entropy|unfamiliar|panels", page.inner_text("body"))
    # No key brings back a map or a threshold, and each half is one colour, as the prediction is.
    press(page, "4", "5", ",")
    shown = on_screen(page).astype(int)
    assert np.ptp(shown[:, :31], axis=(0, 1)).max() < 3 and np.ptp(shown[:, 33:], axis=(0, 1)).max() < 3
    box = page.locator(".card img").first.bounding_box()
    assert box["width"] / box["height"] == pytest.approx(2 * 64 / 48, rel=0.02)

    press(page, "g", "g", "u")
    assert page.inner_text("#name") == order[1] and page.inner_text("aside .audit-progress") == "1 of 5 marked"
    press(page, "b", "ArrowRight", "g")
    page.reload()
    assert loaded(page).inner_text("#name") == order[4]
    # A held key marks one image, and the next is the one that was passed over.
    page.keyboard.down("g")
    loaded(page).keyboard.down("g")
    page.keyboard.up("g")
    assert page.inner_text("#name") == order[2] and page.inner_text("aside .audit-progress") == "4 of 5 marked"
    assert "1 unmarked will count as bad" in page.inner_text("aside")
    press(page, "b")
    assert "unmarked" not in page.inner_text("aside")
    wanted = dict(zip(order, ["good", "bad", "bad", "good", "good"], strict=True))
    assert downloaded(page, "aside .download-audit") == wanted | dict(i0="bad")

    press(page, "x", "Escape")
    page.select_option("#show", "bad")
    page.fill("#search", "")
    assert sorted(names(page)) == ["i0", order[1]]
    del wanted[order[2]]
    assert downloaded(page, "#download-marks") == wanted | dict(i0="bad")

    # In another order, the names have other predictions. Only the first keeps its own.
    write_page(tmp_path, [NAMES[0], *NAMES[:0:-1]], pictures=False)
    page.reload()
    assert names(page) == ["i0"]
    write_page(tmp_path, id="another model")
    page.reload()
    assert names(page) == []


def test_verdicts_reach_any_browser_and_a_changed_mark_withdraws_the_promise(visit, tmp_path, monkeypatch):
    listed, run = [f"i{index}" for index in range(16)], tmp_path / "run"
    made_up_run(tmp_path, listed)
    # A page of another release, which `pick` replaces.
    html = (write_page(run, listed, id="model") / "index.html").read_text(encoding="utf-8")
    (run / "index.html").write_text(html[html.index('<script type="application/json"') :], encoding="utf-8")
    bad, missing, *good = apis.pick(run, 8, "audit").names
    (tmp_path / "first.csv").write_text("\n".join(["name,mark", f"{bad},bad", *(f"{name},good" for name in good)]))
    accepted = apis.decide(run, tmp_path / "first.csv", risk=0.6).accept[0]

    page = visit(run)
    page.click("#decided .verdict-bad")
    assert {*names(page)} == {bad, missing} and page.inner_text(".card .verdict-missing") == "not judged, so bad"
    assert "1 unmarked will count as bad" in page.inner_text("#audit") and page.is_visible("#promise")
    for name, key in ((good[0], "b"), (good[0], "x"), (missing, "g"), (accepted, "b")):
        page.evaluate(f"location.hash = 'image={name}'")
        expect(page.locator("#name")).to_have_text(name)
        press(loaded(page), key)
        assert page.is_visible("#outdated") and not page.is_visible("#promise")
        if name != accepted:
            press(page, "u")
            assert page.is_visible("#promise") and not page.is_visible("#outdated")

    press(page, "Escape")
    with page.expect_download() as download:
        page.click("#outdated button")
    download.value.save_as(tmp_path / "audit.csv")
    monkeypatch.chdir(tmp_path)
    assert main(shlex.split(page.inner_text("#outdated code"))[1:]) == 0
    verdicts = {name: row["verdict"] for name, row in table_of(run).items() if row["verdict"]}
    assert verdicts == dict.fromkeys(good, "good") | {bad: "bad", missing: "missing", accepted: "bad"}
    page.reload()
    page.click("#decided .review")
    assert accepted in names(page) and "60%" in page.inner_text("#promise") and not page.is_visible("#outdated")


def test_one_gesture_makes_one_mark(visit, tmp_path):
    page = loaded(visit(write_page(tmp_path), "image=i0"))

    def marked():
        return loaded(page).text_content("#marked b")

    # The next image appears between the two clicks.
    page.mouse.move(*middle_of(page, "#good"))
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        assert marked() == "All marks: 1 good, 0 bad"
    for _ in range(3):
        page.keyboard.down("Enter")
        assert marked() == "All marks: 2 good, 0 bad"
    page.keyboard.up("Enter")
    page.dblclick("#undo")
    assert marked() == "All marks: 1 good, 0 bad" and page.inner_text("#name") == "i1"


def test_names_are_downloaded_as_scores_csv_writes_them(visit, tmp_path):
    pieces, rng = [*"=+-@'\t\r\n \x1c\x85\ufeff\",e%/:07é²\\&#", "Jan", "TRUE", "x"], random.Random(0)
    odd = {"".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(400)}
    odd = [*sorted(odd), "__proto__", "constructor", "1-Jan", "😀", os.fsdecode(b"\xe9")]
    write_page(tmp_path, ["__proto__"])
    write_decisions(
        write_page(tmp_path, odd, pictures=False, outputs=["review"]), marks=dict.fromkeys(odd, "good")
    )
    page = loaded(visit(tmp_path, "image=__proto__"))
    press(page, "b")
    page.evaluate("() => { for (const _ of Array(99)) document.getElementById('previous').click(); }")
    page.evaluate("() => { for (const _ of Array(199)) document.getElementById('next').click(); }")
    # After so many changes, the URL follows a little later.
    page.wait_for_url(lambda url: url.endswith("udce9"))
    page.reload()
    assert loaded(page).inner_text("#position") == f"{len(odd)} of {len(odd)}"
    press(page, "Escape")
    wanted = [as_text(name).encode(errors="backslashreplace").decode() for name in odd]
    assert list(downloaded(page, "#download-marks")) == wanted


@pytest.mark.slow
def test_marks_belong_to_a_folder_and_two_tabs_share_them(visit, tmp_path):
    a, b = write_page(tmp_path / "a"), write_page(tmp_path / "b")
    tabs = [visit(a, "image=i0"), visit(a, "image=i4"), visit(b, "image=i0")]
    press(loaded(tabs[0]), "g")
    tabs[1].wait_for_selector("#marked:not([hidden])", state="attached")
    press(loaded(tabs[1]), "b", "Escape")
    assert downloaded(tabs[1], "#download-marks") == dict(i0="good", i4="bad")
    assert loaded(tabs[2]).get_attribute("#good", "aria-pressed") == "false"


@pytest.mark.slow
def test_marks_that_cannot_be_stored_can_still_be_downloaded(visit, tmp_path):
    page = loaded(visit(write_page(tmp_path), "image=i0&show=unmarked"))
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('full'); }; }")
    press(page, "g", "b")
    assert page.is_visible("#unsaved") and page.inner_text("#position") == "3 of 8"
    press(page, "Escape")
    assert names(page) == NAMES[2:] and downloaded(page, "#download-marks") == dict(i0="good", i1="bad")
