"""The review page keeps the reader's place, and its controls do what one expects."""

import shutil
import unicodedata

import numpy as np
import pytest
from page_helpers import NAMES, loaded, names, on_screen, press, rows_of, write_decisions, write_page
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


def test_a_threshold_is_typed_kept_for_each_map_and_counted_over_the_run(visit, folder):
    page = loaded(visit(folder, "image=i0&layer=total"))
    page.locator("#limit").press_sequentially("0.28")
    press(page, "Enter", "6")
    assert page.input_value("#limit") == ""
    page.fill("#limit", "0.86")
    below = rows_of(page, "#rejected")
    press(page, "Enter", "Control+Alt+[")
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
    press(page, "ArrowRight")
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
