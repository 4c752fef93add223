"""Run one part, and add each of its results to `OUT/PART.tsv` as it comes."""

import functools
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from gpu.camvid import camvid_rows
from gpu.precision import precision_rows
from speed.inference import predict_one
from speed.measuring import Row, in_turns
from speed.subjects import Subjects
from speed.training import loss_time, step_time

_REPOSITORY = Path(__file__).parents[3]
# A CPU divides each side by this.
_CPU_SHRINK = 4


def _frame_time(subjects: Subjects, rounds: int, classes: int, size: tuple[int, int]) -> Row:
    ours, stock = subjects.model(classes).eval(), subjects.model(classes, bayesian=False).eval()
    batch = ours.data_preprocessor(subjects.batch(1, *size, classes))
    works = dict(ours=lambda: predict_one(ours, batch, keep_logits=False), stock=lambda: predict_one(stock, batch))
    times, work = in_turns(works, rounds), f"Labels and maps, {size[0]}×{size[1]}, {classes} classes"
    return work, times["ours"], "stock mmseg, labels only", times["stock"], "s"


def speed_rows(subjects: Subjects) -> Iterator[tuple[str, str]]:
    rounds, shrink = (1, _CPU_SHRINK) if subjects.device == "cpu" else (9, 1)
    frame = 1024 // shrink, 2048 // shrink
    for measure in (
        *(functools.partial(_frame_time, classes=classes, size=frame) for classes in (19, 150)),
        *(functools.partial(step_time, count=count, side=side // shrink) for count, side in ((2, 512), (1, 1024))),
        functools.partial(loss_time, side=128 // shrink),
    ):
        work, ours, peer, theirs, _ = measure(subjects, rounds)
        assert theirs is not None
        yield work, f"{1000 * ours:.1f} ms, against {1000 * theirs:.1f} ms for {peer}: {ours / theirs:.3g}×"


def pytest_rows(device: str, out: Path) -> Iterator[tuple[str, str]]:
    """The tests marked `cuda`, or on a CPU the quick ones' twins."""
    chosen, report = ["-m", "cuda"] if device == "cuda" else ["-k", "cpu] or [cpu"], out / "tests.xml"
    report.unlink(missing_ok=True)
    status = subprocess.call([sys.executable, "-m", "pytest", *chosen, f"--junitxml={report}"], cwd=_REPOSITORY)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = sum(case.find("skipped") is not None for case in cases)
    passed = len(cases) - len(failed) - skipped
    yield f"`pytest {' '.join(chosen)}`", f"{passed} passed, {len(failed)} failed, {skipped} skipped"
    yield from ((f"`{case.get('name')}`", "failed") for case in failed[:10])
    if status or not passed:
        raise RuntimeError(f"pytest ended with status {status}, and {passed} tests passed.")


def _rows(part: str, device: str, camvid: Path, out: Path, limit: float) -> Iterator[tuple[str, str]]:
    weights = out / "camvid.pth"
    if part == "camvid":
        yield from camvid_rows(camvid, weights, device, limit)
    elif part == "tests":
        yield from pytest_rows(device, out)
    else:
        trained = weights.exists() and (camvid / "test").is_dir()
        yield "Weights and images", "CamVid's" if trained else "random weights, and generated scenes"
        subjects = Subjects(weights, camvid / "test", device) if trained else Subjects(None, None, device)
        yield from (speed_rows if part == "speed" else precision_rows)(subjects)


def main(part: str, device: str, camvid: str, out: str, limit: str) -> None:
    with Path(out, f"{part}.tsv").open("a", encoding="utf-8") as file:
        for row in _rows(part, device, Path(camvid), Path(out), float(limit)):
            print(*row, sep="\t", file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
