"""How quick the review page is with 5,000 images, in headless Chromium.

python tools/benchmarks/page_speed.py OUT    # a folder that `predict` wrote, whose images are repeated
"""

import argparse
import dataclasses
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import sync_playwright

from mmseg_vbll.files.run_folders import read_run
from mmseg_vbll.outputs.folder import OutputFolder
from mmseg_vbll.outputs.run_files import OUTPUTS, RunFiles

_IMAGES = 5000
_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def write_repeated(source: Path, target: Path) -> None:
    run, files = read_run(source), RunFiles(source, {})
    originals = list(filter(None, map(files.read_record, run["sources"])))
    folder, records = OutputFolder(target, run["classes"], run["palette"], {}, ["review"]), []
    (target / "review").mkdir()
    for index in range(_IMAGES):
        original = originals[index % len(originals)]
        records.append(dataclasses.replace(original, name=f"image_{index}"))
        for suffix in OUTPUTS["review"]:
            link = folder.files.path("review", records[-1].name, suffix)
            link.symlink_to(files.path("review", original.name, suffix).resolve())
    folder.finish(records, {}, run["limits"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        write_repeated(parser.parse_args().out, Path(name))
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        steps: dict[str, Callable[[], object]] = {
            "Load": lambda: page.goto(Path(name, "index.html").as_uri()),
            "Sort": lambda: page.select_option("#sort", "mean_total"),
            "Filter": lambda: page.fill("#search", "7"),
            "Open an image": lambda: page.evaluate("document.querySelector('.card').click()"),
            "Switch the map": lambda: page.keyboard.press("2"),
            "Next image": lambda: page.keyboard.press("ArrowRight"),
        }
        for title, step in steps.items():
            start = time.perf_counter()
            step()
            page.wait_for_function("document.getElementById('viewer').ariaBusy !== 'true'")
            page.evaluate(_PAINTED)
            print(f"| {title} | {1000 * (time.perf_counter() - start):.0f} ms |")


if __name__ == "__main__":
    main()
