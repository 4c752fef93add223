"""The page of `teach` in Chromium, on a real session. The images are 48×32, in blocks of three classes."""

import base64
import io
import re

import numpy as np
import pytest
from folder_helpers import write_pairs
from PIL import Image
from playwright.sync_api import expect
from teaching_helpers import click_classes

from mmseg_vbll.io.annotations.answers import CANT_TELL, Journal

MARKUP = '<img src=x onerror="alert(1)">'


def stored(served):
    """The strokes and answers on the disk."""
    return list(Journal(served.session.folder).strokes.values())


def mask_of(served, name="n0.png"):
    return np.asarray(Image.open(served.root / "masks" / name))


@pytest.fixture
def taught(served):
    """With classes a, b and c, and nine clicks on the first image."""
    served.session.encoder.encode_all()
    click_classes(served.session, mask_of(served))
    return served


def at(page, x, y):
    """Where a point of the image is in the window, while the whole image shows."""
    box = page.locator("#canvas").bounding_box()
    scale = min(box["width"] / 48, box["height"] / 32)
    return box["x"] + box["width"] / 2 + (x - 24) * scale, box["y"] + box["height"] / 2 + (y - 16) * scale


def drag(page, start, end, **options):
    page.mouse.move(*start)
    page.mouse.down(**options)
    page.mouse.move(*end, steps=2)
    page.mouse.up(**options)


def settle(page, strokes, answers=0):
    expect(page.locator("#counts")).to_have_text(re.compile(f"^{strokes} strokes? and {answers} answers? "))
    expect(page.locator("#saved")).to_have_text("✓ Saved")
    expect(page.locator("#stage")).to_have_attribute("aria-busy", "false")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def on_screen(page):
    """The colour in the middle of each of the image's pixels, without the marks."""
    text = page.locator("#canvas").evaluate("canvas => canvas.toDataURL()")
    shot = np.asarray(Image.open(io.BytesIO(base64.b64decode(text.split(",")[1]))).convert("RGB"))
    box = page.locator("#canvas").bounding_box()
    xs, ys = at(page, np.arange(48) + 0.5, np.arange(32) + 0.5)
    return shot[(ys - box["y"]).astype(int)][:, (xs - box["x"]).astype(int)].astype(int)


def test_from_no_classes_to_a_saved_model(served, visit):
    page = visit(served)
    expect(page.locator("#guide")).to_contain_text("Name your classes")
    expect(page.locator("#ask")).to_be_disabled()
    for count, name in enumerate(["rest", MARKUP], 1):
        page.keyboard.type(f"{name}\n")
        expect(page.locator("#classes li")).to_have_count(count)
    assert page.locator("#classes .choice span").all_text_contents() == ["rest", MARKUP]
    expect(page.locator("#guide")).to_contain_text("inside “rest”")
    plain = on_screen(page)
    assert np.abs(plain - served.session.picture(0)).mean() < 8

    page.mouse.click(*at(page, 10.5, 5.5))
    expect(page.locator("#guide")).to_contain_text(f"paint “{MARKUP}”")
    press(page, "2")
    drag(page, at(page, 30, 20), at(page, 40, 25))
    settle(page, 2)
    click, stroke = stored(served)
    assert (click.label, stroke.label, stroke.image) == (0, 1, "n0.png")
    np.testing.assert_allclose(
        [*click.points, *stroke.points], [[10.5, 5.5], [30, 20], [35, 22.5], [40, 25]], atol=0.1
    )

    # At full opacity, the screen holds the session's own prediction.
    page.locator("#opacity").fill("100")
    colours = np.array([entry.colour for entry in served.session.state().classes])
    labels = np.asarray(Image.fromarray(served.session.layers(0).labels).resize((48, 32), Image.NEAREST))
    assert len(np.unique(labels)) == 2
    assert (np.abs(on_screen(page)[:, :, None] - colours).sum(3).argmin(2) == labels).mean() > 0.95
    page.locator("#canvas").focus()
    press(page, "p")
    assert (on_screen(page) == plain).all()

    page.click("#finish")
    expect(page.locator("#finishing h2")).to_have_text("The model is saved")
    assert (served.session.folder / "model.pth").is_file()
    expect(page.locator("#command")).to_contain_text(str(served.session.folder / "model.pth"))
    page.click("#stop")
    expect(page.locator("#trouble")).to_contain_text("teach has stopped. All your marks are saved")
    served.running.result(60)


def test_tools_and_keys(taught, visit):
    page = visit(taught)
    press(page, "ArrowRight", "3")
    expect(page.locator("#name")).to_have_text("n1.png")
    settle(page, 9)
    middle, spot = at(page, 24, 16), at(page, 12, 8)
    page.mouse.click(*spot)
    # The wheel keeps the point under the mouse, and the brush keeps its size on the screen.
    press(page, "]", "]", "]", "]")
    page.mouse.click(*spot)
    page.mouse.wheel(0, -100)
    page.wait_for_function("() => stage.zoom > 1")
    page.mouse.click(*spot)
    press(page, "f", "e")
    # Neither drag paints, and together they move the image's (12, 8) to the middle.
    page.keyboard.down(" ")
    drag(page, spot, (middle[0], spot[1]))
    page.keyboard.up(" ")
    drag(page, (middle[0], spot[1]), middle, button="right")
    page.mouse.click(*middle)
    settle(page, 13)
    small, large, zoomed, _ = added = stored(taught)[9:]
    np.testing.assert_allclose([stroke.points[0] for stroke in added], [[12, 8]] * 4, atol=0.2)
    assert [(stroke.image, stroke.label) for stroke in added] == [("n1.png", 2)] * 3 + [("n1.png", None)]
    assert small.radius < zoomed.radius < large.radius

    # Undo outlives a reload, and returns to the image that it changes.
    page.reload()
    settle(page, 13)
    press(page, "ArrowRight", "Control+z", "Control+z")
    settle(page, 11)
    expect(page.locator("#name")).to_have_text("n1.png")
    press(page, "Control+Shift+z", "2", "Shift+ArrowLeft", "Enter")
    settle(page, 13)
    redone, typed = stored(taught)[11:]
    assert (redone.points, redone.radius) == (zoomed.points, zoomed.radius)
    assert typed.label == 1 and 22 < typed.points[0][0] < 24

    pictures = [on_screen(page)]
    for key, words in (("u", "more marks would help"), ("k", "unlike your marks")):
        press(page, key)
        expect(page.locator("#legend")).to_contain_text(words)
        settle(page, 13)
        pictures.append(on_screen(page))
    assert all(np.abs(picture - pictures[index - 1]).mean() > 5 for index, picture in enumerate(pictures))


def test_questions(taught, visit):
    page = visit(taught)
    press(page, "q")
    asked = []
    for answers, keys in enumerate([["2"], ["x"], ["n", *"bud", "Enter"]]):
        settle(page, 9, answers)
        asked.append(question := taught.session.next_question())
        expect(page.locator("#name")).to_have_text(f"n{question.image}.png")
        assert page.evaluate("[stage.x, stage.y, stage.layers.length]") == [question.x, question.y, 1]
        press(page, *keys)
    settle(page, 9, 3)
    assert [(s.label, s.points) for s in stored(taught)[9:]] == [
        (label, [[question.x, question.y]]) for label, question in zip([1, CANT_TELL, 3], asked, strict=True)
    ]
    expect(page.locator("#answered")).to_have_text("✓ Last answer: bud")

    # An undone answer's question comes back, also after a reload. A key that is held answers once.
    press(page, "Control+z")
    settle(page, 9, 2)
    page.reload()
    for answers in (2, 3):
        settle(page, 9, answers)
        page.keyboard.down("1")
    press(page, "Escape")
    settle(page, 9, 3)
    assert (stored(taught)[-1].label, stored(taught)[-1].points) == (0, [[asked[2].x, asked[2].y]])


@pytest.mark.slow
def test_the_accuracy_is_put_in_words(taught, visit):
    page, session = visit(taught), taught.session
    expect(page.locator("#accuracy")).to_have_text("Accuracy: not known yet")
    while (accuracy := session.state().accuracy) is None:
        question = session.next_question()
        label = mask_of(taught, f"n{question.image}.png")[int(question.y), int(question.x)]
        session.answer(f"q{question.id}", question.id, int(label))
    expect(page.locator("#accuracy")).to_have_text(f"About {accuracy.value:.0%} of pixels are right")
    interval = f"{accuracy.low:.0%} to {accuracy.high:.0%}"
    expect(page.locator("#range")).to_contain_text(f"{interval}, by your last {accuracy.count} answers")


def test_fingers_and_a_pen(taught, visit):
    page = visit(taught, has_touch=True, is_mobile=True, viewport=dict(width=768, height=1024))
    device = page.context.new_cdp_session(page)

    def touch(*steps):
        for kind, points in [*steps, ("touchEnd", [])]:
            fingers = [dict(x=x, y=y, id=index) for index, (x, y) in enumerate(points)]
            device.send("Input.dispatchTouchEvent", dict(type=kind, touchPoints=fingers))

    def tap_after_swipe(selector, effect):
        """Chromium takes a tap that follows a quick swipe as only stopping it."""
        for _ in range(100):
            page.tap(selector)
            page.wait_for_timeout(300)
            if page.evaluate(effect):
                return
        pytest.fail(f"{selector} does not answer to a tap")

    page.locator("#classes .choice").nth(1).tap()
    expect(page.locator("#classes .choice").nth(1)).to_have_attribute("aria-pressed", "true")
    a, b, c = (at(page, x, 16) for x in (12, 24, 36))
    touch(("touchStart", [a]), ("touchMove", [b]))
    # A second finger makes a pinch of what began as a stroke.
    touch(("touchStart", [a]), ("touchStart", [a, b]), ("touchMove", [a, c]))
    page.wait_for_function("() => Math.abs(stage.zoom - 2) < 0.05")
    tap_after_swipe("#fit", "stage.zoom === 1")
    for kind in ("mousePressed", "mouseReleased"):
        device.send("Input.dispatchMouseEvent", dict(type=kind, x=c[0], y=c[1], button="left", pointerType="pen"))
    touch(("touchStart", [a]), ("touchMove", [b]))
    page.wait_for_function("() => Math.abs(stage.x - 12) < 0.5")
    tap_after_swipe("#ask", "quiz.active")
    page.wait_for_function("() => quiz.open")
    settle(page, 11)
    page.locator("#classes .choice").nth(2).tap()
    settle(page, 11, 1)
    finger, pen, answer = stored(taught)[9:]
    np.testing.assert_allclose([*finger.points, *pen.points], [[12, 16], [24, 16], [36, 16]], atol=0.1)
    assert (finger.label, pen.label, answer.label) == (1, 1, 2)
    assert page.evaluate("document.documentElement.scrollWidth") == 768


def test_a_full_disk_is_reported_and_loses_nothing(taught, visit, fill_disk):
    page, free_disk = visit(taught), fill_disk()
    for x in (10, 20):
        page.mouse.click(*at(page, x, 5))
    for _ in range(2):
        expect(page.locator("#saved")).to_have_text("2 not saved")
        expect(page.locator("#trouble")).to_contain_text("No space left on device")
        assert taught.session.state().strokes == 9
        page.reload()
    free_disk()
    settle(page, 11)
    expect(page.locator("#trouble")).to_be_hidden()
    assert [round(stroke.points[0][0]) for stroke in stored(taught)[9:]] == [10, 20]


@pytest.mark.slow
def test_what_is_done_while_the_server_is_away_is_saved_after_a_restart(taught, visit):
    painting, asking = visit(taught), visit(taught)
    press(asking, "q")
    settle(asking, 9)
    question = taught.session.next_question()
    taught.stop()
    painting.mouse.click(*at(painting, 10, 5))
    press(asking, "3")
    for page in (painting, asking):
        expect(page.locator("#saved")).to_have_text("1 not saved")
        expect(page.locator("#trouble")).to_contain_text("teach is not answering")
    expect(asking.locator("#answered")).to_be_empty()
    painting.close()

    # A new image changes the others' ids.
    (taught.root / "images/a.png").write_bytes((taught.root / "images/n3.png").read_bytes())
    settle(visit(taught.start()), 11)
    click, answer = stored(taught)[9:]
    assert (click.image, click.label, round(click.points[0][0])) == ("n0.png", 0, 10)
    assert (answer.image, answer.label, answer.points) == (f"n{question.image}.png", 2, [[question.x, question.y]])
    expect(asking.locator("#trouble")).to_contain_text("teach was started again")


@pytest.mark.slow
def test_two_tabs_follow_each_other_and_undo_only_their_own(taught, visit):
    taught.session.add_class("spare")
    first, second = visit(taught), visit(taught)
    first.mouse.click(*at(first, 10, 5))
    settle(second, 10)
    second.mouse.click(*at(second, 20, 5))
    settle(first, 11)
    press(first, "Control+z")
    settle(second, 10)
    assert round(stored(taught)[-1].points[0][0]) == 20

    first.get_by_label("Rename or remove a", exact=True).click()
    expect(first.locator("#remove")).to_be_disabled()
    first.keyboard.type("b\n")
    expect(first.locator("#editing .problem")).to_contain_text("taken")
    first.keyboard.type("ark\n")
    first.get_by_label("Rename or remove spare").click()
    first.click("#remove")
    expect(second.locator("#classes .choice span")).to_have_text(["bark", "b", "c"])


@pytest.mark.slow
def test_a_list_of_2000_images_with_a_damaged_one(unstarted, visit):
    write_pairs(unstarted.root, count=1)
    images = unstarted.root / "images"
    for index in range(1999):
        (images / f"copy{index:04}.png").hardlink_to(images / "n0.png")
    (images / "<b>.png").write_text("no image")
    page = visit(unstarted.start())
    expect(page.locator("#position")).to_have_text("1 of 2,000")
    expect(page.locator("#encoding")).to_contain_text(" of 2,000")
    page.locator("#list").evaluate("list => list.scrollTop = list.scrollHeight")
    page.locator("#rows button", has_text="n0.png").locator("img[src]").click()
    expect(page.locator("#position")).to_have_text("2,000 of 2,000")
    assert page.locator("#rows button").count() < 12
    page.fill("#search", "Y1234")
    press(page, "Enter")
    expect(page.locator("#name")).to_have_text("copy1234.png")
    page.get_by_text("1 file skipped").click()
    expect(page.locator("#unreadable li")).to_contain_text("<b>.png")
