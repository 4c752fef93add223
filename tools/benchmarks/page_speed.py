"""How quick the review page is with 100,000 images, in headless Chromium.

python tools/benchmarks/page_speed.py OUT    # a folder that `predict` wrote, whose images are repeated
"""

import argparse
import dataclasses
import math
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import sync_playwright

from mmseg_vbll.runs.folder import RunFolder
from mmseg_vbll.runs.spec import RunSpec

_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write_repeated(source: Path, target: Path, count: int) -> None:
    run = RunFolder.open(source)
    originals = list(filter(None, (run.files(name).read_record() for name in run.table.names)))
    folder, records = RunFolder(target, RunSpec(run.spec.classes, run.spec.palette, outputs=["review"])), []
    (target / "review").mkdir()
    for copy in range(math.ceil(count / len(originals))):
        (target / "review" / str(copy)).symlink_to((source / "review").resolve())
        records += [dataclasses.replace(original, name=f"{copy}/{original.name}") for original in originals]
    start = time.process_time()
    folder.finish(records[:count], {}, run.stored["limits"])
    megabytes = (target / "index.html").stat().st_size / 1e6
    print(f"The table and a page of {megabytes:.0f} MB took {time.process_time() - start:.0f} s of CPU to write.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=100_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        write_repeated(args.out, Path(name), args.images)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        steps: dict[str, Callable[[], object]] = {
            "Load": lambda: page.goto(Path(name, "index.html").as_uri()),
            "Sort": lambda: page.select_option("#sort", "mean_total"),
            "Filter": lambda: page.fill("#search", "7"),
            "Open an image": lambda: page.evaluate("document.querySelector('.card').click()"),
            "Switch the map": lambda: page.keyboard.press("2"),
            "Next image": lambda: page.keyboard.press("ArrowRight"),
            "Mark, and next": lambda: page.keyboard.press("g"),
        }
        for title, step in steps.items():
            start = time.perf_counter()
            step()
            page.wait_for_function("document.getElementById('viewer').ariaBusy !== 'true'")
            page.evaluate(_PAINTED)
            print(f"| {title} | {1000 * (time.perf_counter() - start):.0f} ms |")


if __name__ == "__main__":
    main()
