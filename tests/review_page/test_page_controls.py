"""The review page keeps the reader's place, and its controls do what one expects."""

import shutil
import time
import unicodedata

import numpy as np
import pytest
from page_helpers import NAMES, loaded, middle_of, names, on_screen, press, rows_of, write_decisions, write_page
from playwright.sync_api import expect

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_page(tmp_path_factory.mktemp("controls"))


def test_reload_and_back_keep_the_place(visit, folder):
    page = visit(folder)
    page.select_option("#class", "1")
    page.select_option("#sort", "class_dice")
    page.locator(".card").nth(1).click()
    press(loaded(page), "ArrowRight", "6")
    page.fill("#limit", "0.9")
    page.reload()
    assert (loaded(page).inner_text("#name"), page.inner_text("#position")) == ("i3", "3 of 4")
    assert page.inner_text("#layers [aria-pressed=true]") == "6 Confidence"

    page.go_back()
    expect(page.locator(".card:focus b")).to_have_text("i3")
    assert names(page) == ["i7", "i5", "i3", "i1"] and "limit.confidence=0.9" in page.url
    page.go_back()
    assert names(page) == NAMES[1::2] and page.input_value("#sort") == ""
    page.goto((folder / "review/i0.jpg").as_uri())
    page.go_back()
    assert names(page) == NAMES[1::2] and page.input_value("#class") == "1"

    page.goto(f"{(folder / 'index.html').as_uri()}#class=9&sort=x&show=constructor&page=-1&image=%22&least=1")
    assert names(page) == NAMES


def test_ranges_ranks_and_searches(visit, tmp_path):
    decomposed = unicodedata.normalize("NFD", "Café")
    page = visit(write_page(tmp_path, [decomposed, *NAMES[1:]], pictures=False), "sort=mistake_rank")
    assert names(page)[:3] == ["i5", "i2", decomposed] and "unranked" in page.locator(".card").nth(2).inner_text()
    page.check("#reverse")
    assert names(page)[:3] == ["i2", "i5", decomposed]
    page.locator("#most").press_sequentially("0.25")
    assert names(page) == ["i2", decomposed, "i1"]
    page.select_option("#filter", "error_rate")
    assert page.input_value("#most") == "" and len(names(page)) == 8
    page.fill("#search", "É")
    assert names(page) == [decomposed]
    page.fill("#search", "nothing")
    page.click("#no-match button")
    assert len(names(page)) == 8 and not page.is_visible("#no-match")


def test_numbers_and_names_are_taken_as_they_are_typed(visit, tmp_path):
    listed = ["a", "day/b", "007", "c.png", "c.jpg", "v1.5", "v1"]
    images = [
        (name, [48, 64], [value], [])
        for name, value in zip(listed, [-0.3, -0.1, 0.1, 0.3, 3, 900, 2000], strict=True)
    ]
    page = visit(write_page(tmp_path, pictures=False, images=images, columns=["mean_novelty"]))
    for typed, first in {"-0.2": 1, "−0.2": 1, "-0,2": 1, "-.2": 1, "2e-1": 3, "1,000": 6, "0.2x": 0}.items():
        page.fill("#least", "")
        page.keyboard.type(typed)
        assert (page.input_value("#least"), names(page)) == (typed, listed[first:])
    assert page.get_attribute("#least", "aria-invalid") == "true"
    searches = {
        "day/b ": "day/b",
        "B.JPEG": "day/b",
        "b.j": "day/b",
        '"C:\\in\\day\\b.tif"': "day/b",
        "'007": "007",
    }
    for typed, found in (searches | {"a.jpg": "a", "/in/a.jpg": "a", "c.jpg": "c.jpg", "v1.5": "v1.5"}).items():
        page.fill("#search", typed)
        assert names(page) == [found], typed


def test_a_class_that_the_model_missed_is_listed_first_and_as_missed(visit, tmp_path):
    # Each class's index, share, doubt and expected Dice, which for an unpredicted class is its chance of absence.
    found = dict(
        poor=[[1, 0.1, 0.4, 0.5]], fine=[[1, 0.2, 0.1, 0.9], [2, 0, 0, None]], lost=[[1, 0, 0, 0.99]], bare=[]
    )
    images = [(name, [48, 64], [0.5 + row / 10], rows) for row, (name, rows) in enumerate(found.items())]
    page = visit(write_page(tmp_path, pictures=False, images=images, columns=["expected_dice"]), "class=1")
    for order in ("", "expected_dice", "doubt", "class_dice"):
        page.select_option("#sort", order)
        assert names(page) == ["lost", "poor", "fine"]
    assert page.locator(".card .missed").all_text_contents() == ["missed: hole"]
    page.select_option("#class", "")
    page.select_option("#show", "missed")
    assert names(page) == ["lost"]


def test_a_threshold_is_typed_kept_for_each_map_and_counted_over_the_run(visit, folder):
    page = loaded(visit(folder, "image=i0&layer=total"))
    page.locator("#limit").press_sequentially("0.28")
    press(page, "Enter", "6", *"o" * 7)
    assert page.input_value("#limit") == "0.28" and page.input_value("#reject") == "total"
    assert np.array_equal(on_screen(page)[0, :, 2] > 150, np.arange(64) >= 28)
    # Confidence is 1 − total / 2, so the same pixels lie below 0.86.
    page.select_option("#reject", "confidence")
    assert float(page.input_value("#limit")) == pytest.approx(0.86, abs=0.003)
    page.fill("#limit", "")
    page.keyboard.type("-0.2")
    assert "Rejected: below -0.2" in rows_of(page, "#rejected")
    page.fill("#limit", "0.86")
    below = rows_of(page, "#rejected")
    press(page, "Enter", "Control+Alt+[")
    assert page.inner_text("#layers [aria-pressed=true]") == "5 Total entropy"
    page.select_option("#reject", "total")
    above = rows_of(page, "#rejected")
    # Even images keep 28 columns, none wrong. Odd ones keep 56, of which 8 are wrong.
    for rows, title in ((above, "Rejected: above 0.28"), (below, "Rejected: below 0.86")):
        shown = [float(cell[:-1]) / 100 for cell in (*rows[title], *rows["Wrong, of those kept"])]
        assert shown == pytest.approx([36 / 64, 44 / 128, 0, 8 / 84], abs=0.01)


def test_a_rerun_shows_new_values_and_a_missing_file_a_message(visit, tmp_path):
    page = loaded(visit(write_page(tmp_path), "image=i0"))
    press(page, "+", "d", "d")
    assert page.inner_text("#where") == "At x 34, y 24"
    press(page, "f")
    assert page.inner_text("#where") == "At x 32, y 24"
    assert float(rows_of(page, "#values")["Total entropy"][0]) == pytest.approx(0.325, abs=0.003)
    write_page(tmp_path, top=0.32)
    for suffix in ("js", "jpg"):
        (tmp_path / f"review/i1.{suffix}").unlink()
    page.reload()
    press(loaded(page), "w", "f", "o", "p")
    assert float(rows_of(page, "#values")["Total entropy"][0]) == pytest.approx(0.1625, abs=0.003)
    # The photograph is red, and so are the errors alone.
    assert np.array_equal(np.ptp(on_screen(page)[0], axis=1) > 50, np.arange(64) >= 48)
    press(page, "ArrowRight", "g", "b")
    assert page.is_disabled("#good") and page.text_content("#marked b") == "All marks: 0 good, 0 bad"
    assert "review/i1.js is missing" in page.inner_text("#status") and "Rejected" not in page.inner_text("aside")
    assert "review/i1.jpg is missing" in page.locator(".card").nth(1).text_content()


@pytest.mark.slow
def test_a_long_run_is_shown_a_page_at_a_time(visit, tmp_path):
    page = visit(write_page(tmp_path, [f"i{index}" for index in range(5000)], pictures=False), "image=i4079")
    assert "needs the folder `review`" in loaded(page).inner_text("#status")
    press(page, "Escape")
    assert page.input_value("#page") == "34" and len(names(page)) == 120
    scrolled = page.evaluate("scrollY")
    page.reload()
    page.wait_for_function(f"scrollY > 0 && scrollY === {scrolled}")
    page.locator(".card").last.press("ArrowRight")
    expect(page.locator(".card:focus b")).to_have_text("i4080")
    page.locator(".card").last.scroll_into_view_if_needed()
    page.select_option("#sort", "name")
    assert page.evaluate("scrollY") == 0 and names(page)[:3] == ["i0", "i1", "i2"]
    page.locator(".card").first.click()
    page.evaluate("() => { for (let step = 0; step < 90; step++) document.getElementById('next').click(); }")
    page.go_back()
    expect(page.locator(".card:focus b")).to_have_text("i90")
    page.wait_for_timeout(200)
    expect(page.locator(".card:focus")).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_a_phone_taps_pinches_and_marks(visit, tmp_path):
    metrics = {"IoU.road": 0.5, "mIoU": 0.5} | {f"total.long_metric_{index}": 0.123 for index in range(9)}
    write_page(tmp_path, metrics=metrics)
    page = visit(tmp_path, viewport=dict(width=390, height=800), has_touch=True, is_mobile=True)
    page.tap("#metrics summary")
    lines = """(cells) => cells.map((cell) => {
        const range = new Range();
        range.selectNodeContents(cell);
        return range.getClientRects().length;
    })"""
    assert set(page.eval_on_selector_all("#metrics td + td", lines)) == {1}
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    page.locator(".card").first.tap()
    loaded(page).touchscreen.tap(345, 200)
    assert page.inner_text("#where") == "At x 56, y 24" and "Prediction: hole" in page.inner_text("#readout")

    session = page.context.new_cdp_session(page)
    for kind, reach in (("touchStart", 40), ("touchMove", 60), ("touchMove", 80), ("touchEnd", None)):
        fingers = [dict(id=side + 1, x=195 + side * reach, y=200) for side in (-1, 1) if reach]
        session.send("Input.dispatchTouchEvent", dict(type=kind, touchPoints=fingers))
    page.touchscreen.tap(345, 205)
    expect(page.locator("#where")).to_have_text("At x 44, y 24")
    page.tap("#bad")
    assert page.inner_text("#name") == "i1" and page.text_content("#marked b") == "All marks: 0 good, 1 bad"

    def tap(x, y, seconds):
        for kind, fingers in (("touchStart", [dict(x=x, y=y)]), ("touchEnd", [])):
            session.send(
                "Input.dispatchTouchEvent", dict(type=kind, touchPoints=fingers, timestamp=start + seconds)
            )
        loaded(page).wait_for_selector("#viewer[open]")

    # The first tap opens the card that lies where Good then appears. The second is too slow for Chromium to count.
    good, start = middle_of(page, "#good"), time.time()
    page.tap("#close")
    page.evaluate(
        "(y) => scrollBy(0, document.querySelectorAll('.card')[3].getBoundingClientRect().y - y + 50)", good[1]
    )
    for seconds, count in ((1, 0), (1.48, 0), (3, 1), (3.15, 1)):
        tap(*good, seconds)
        assert page.text_content("#marked b") == f"All marks: {count} good, 1 bad"


@pytest.mark.slow
def test_a_trackpad_zooms_by_the_distance_scrolled(visit, folder):
    page = loaded(visit(folder, "image=i0"))
    page.mouse.move(480, 360)
    for _ in range(10):
        page.mouse.wheel(0, -10)
    page.mouse.move(950, 365)
    # As one notch of a wheel: by a quarter.
    expect(page.locator("#where")).to_have_text("At x 57, y 24")


@pytest.mark.slow
@pytest.mark.skipif(FIREFOX is None, reason="needs firefox on the PATH")
def test_firefox_keeps_the_place_and_the_marks(tmp_path):
    # Playwright drives only its own build of Firefox.
    from marionette_driver import Wait
    from marionette_driver.marionette import Marionette

    def find(selector):
        return browser.find_element("css selector", selector)

    def wait_for(selector, text):
        script = "return document.querySelector(`body:not(:has([aria-busy=true])) ${arguments[0]}`)?.innerText"
        Wait(browser, 30).until(lambda _: text in (browser.execute_script(script, [selector]) or ""), message=text)

    write_decisions(write_page(tmp_path), accept=NAMES[2:])
    log = str(tmp_path / "gecko.log")
    browser = Marionette(bin=FIREFOX, headless=True, port=0, gecko_log=log, workspace=str(tmp_path))
    try:
        browser.start_session()
        browser.navigate((tmp_path / "index.html").as_uri())
        wait_for("#count", "8 of 8")
        find("#show [value=accept]").click()
        find(".card").click()
        wait_for("#rejected", "25.0%")
        find("#bad").click()
        write_decisions(tmp_path, accept=NAMES[1:])
        browser.refresh()
        wait_for("#position", "3 of 7")
        browser.go_back()
        wait_for("#gallery", "i2\nbad")
        browser.go_back()
        wait_for("#count", "8 of 8")
        assert find("#show").get_property("value") == ""
    finally:
        browser.cleanup()
