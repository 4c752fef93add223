"""How quickly the page of `teach` answers, through the real command and headless Chromium.

python tools/benchmarks/teach_speed.py IMAGES MASKS TAUGHT

TAUGHT is a folder that `teach IMAGES --answers MASKS` wrote, and is left as it is. MASKS holds NAME.png for each
image, whose values are the indices of the classes. The first start has no labels and an empty feature cache.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import Browser, Page, sync_playwright

# `elapsed` is the time from the next event of a type to the end of the first frame that shows its result.
_STOPWATCH = """(type) => {
  const { question } = quiz, { revision } = server.state;
  const isShown = () => (quiz.active ? quiz.open && quiz.question !== question : view.layers?.revision > revision);
  window.elapsed = new Promise((done) => addEventListener(type, ({ timeStamp }) => {
    const look = () => requestAnimationFrame(() => {
      if (isShown()) setTimeout(() => done(performance.now() - timeStamp));
      else look();
    });
    look();
  }, { once: true, capture: true }));
}"""
_TO_WINDOW = """([x, y]) => {
  const { left, top, width, height } = stage.canvas.getBoundingClientRect();
  return [left + width / 2 + (x - stage.x) * stage.scale, top + height / 2 + (y - stage.y) * stage.scale];
}"""
_STROKES_AN_IMAGE = 5


@contextmanager
def teaching(browser: Browser, arguments: list[str], **environment: str) -> Iterator[Page]:
    """The page of a new process, once it shows an image."""
    command = [sys.executable, "-m", "mmseg_vbll", "teach", *arguments, "--no-browser", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment) as process:
        try:
            assert process.stdout
            url = process.stdout.readline().split()[-1]
            with browser.new_page(viewport={"width": 1366, "height": 768}) as page:
                page.set_default_timeout(600_000)
                page.goto(url)
                page.wait_for_function("() => view.picture !== null")
                yield page
        finally:
            process.kill()


def settle(page: Page) -> None:
    page.wait_for_selector("body:has([data-state=saved]) #stage[aria-busy=false]")


def open_mask(page: Page, masks: Path) -> np.ndarray:
    return np.asarray(Image.open((masks / page.inner_text("#name")).with_suffix(".png")))


def begin_stroke(page: Page, mask: np.ndarray, label: int, random: np.random.Generator) -> None:
    """Press the mouse, and move it along a row for as long as that has the class, up to 40 pixels."""
    row, column = random.choice(np.argwhere(mask == label)).tolist()
    length = int(np.cumprod(mask[row, column : column + 40] == label).sum())
    page.locator("#classes .choice").nth(label).click()
    page.mouse.move(*page.evaluate(_TO_WINDOW, [column + 0.5, row + 0.5]))
    page.mouse.down()
    page.mouse.move(*page.evaluate(_TO_WINDOW, [column + length - 0.5, row + 0.5]), steps=4)


def report_times(page: Page, masks: Path, count: int, title: str) -> None:
    random, strokes, questions = np.random.default_rng(0), [], []
    classes = page.locator("#classes .choice").count()
    for index in range(count):
        if index and index % _STROKES_AN_IMAGE == 0:
            page.keyboard.press("ArrowRight")
        settle(page)
        mask = open_mask(page, masks)
        begin_stroke(page, mask, int(random.choice(np.unique(mask[mask < classes]))), random)
        page.evaluate(_STOPWATCH, "pointerup")
        page.mouse.up()
        strokes.append(page.evaluate("elapsed"))
    page.keyboard.press("q")
    for _ in range(count):
        settle(page)
        x, y = page.evaluate("[quiz.question.x, quiz.question.y]")
        label = int(open_mask(page, masks)[int(y), int(x)])
        key = page.evaluate(f"CLASS_KEYS[{label}]") if label < classes else "x"
        page.evaluate(_STOPWATCH, "keydown")
        page.keyboard.press(key)
        questions.append(page.evaluate("elapsed"))
    for name, times in (("A stroke to the redrawn image", strokes), ("An answer to the next question", questions)):
        print(f"{name}, {title}: median {np.median(times):.0f} ms, 9 in 10 under {np.quantile(times, 0.9):.0f} ms")
    print(*page.evaluate("[server.state.encoded, 'of', server.state.total, 'images were encoded by then']"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("images", "masks", "taught"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--count", type=int, default=20, help="strokes, and answers, to time in each state")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        shutil.copytree(args.taught, f"{scratch}/taught")
        start = time.perf_counter()
        with teaching(browser, [str(args.images), "--out", f"{scratch}/taught"]) as page:
            settle(page)
            page.wait_for_selector("#encoding", state="hidden")
            print(f"A session is continued, with all features read, after {time.perf_counter() - start:.1f} s")
            names = page.locator("#classes .choice span").all_text_contents()
            report_times(page, args.masks, args.count, "with all images encoded")

        start, arguments = time.perf_counter(), [str(args.images), "--out", f"{scratch}/new", "--classes", *names]
        with teaching(browser, arguments, MMSEG_VBLL_CACHE=f"{scratch}/cache") as page:
            mask = open_mask(page, args.masks)
            for label, result in zip(np.unique(mask)[:2].tolist(), ("stroke", "prediction"), strict=True):
                begin_stroke(page, mask, label, np.random.default_rng(0))
                page.mouse.up()
                page.wait_for_function(
                    "() => view.layers" if result == "prediction" else "() => server.state.strokes"
                )
                print(f"Start to the first {result}: {time.perf_counter() - start:.1f} s")
            report_times(page, args.masks, args.count, "while images are encoded")


if __name__ == "__main__":
    main()
