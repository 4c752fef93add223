"""Run one part, and add each of its results to `OUT/PART.tsv` as it comes."""

import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

_REPOSITORY = Path(__file__).parents[3]
# A CPU runs the twins of a few `cuda` tests.
_CHOSEN_TESTS = dict(cuda=["-m", "cuda"], cpu=["tests/layers/test_classifier.py", "-k", "cpu"])


def pytest_rows(device: str) -> Iterator[tuple[str, str]]:
    """Yield each file's outcomes when it ends, so that a time limit loses only the last file's."""
    # One process, with no need of pytest-xdist.
    options = ["-v", "-o", "addopts=--import-mode=importlib", "-ra", "--continue-on-collection-errors"]
    command = [sys.executable, "-u", "-m", "pytest", *options, *_CHOSEN_TESTS[device]]
    files: dict[str, Counter[str]] = {}

    def last_file() -> Iterator[tuple[str, str]]:
        for name, outcomes in list(files.items())[-1:]:
            yield f"`{name}`", ", ".join(f"{count} {outcome.lower()}" for outcome, count in outcomes.items())

    with subprocess.Popen(command, cwd=_REPOSITORY, stdout=subprocess.PIPE, text=True) as pytest:
        for line in pytest.stdout or ():
            print(line, end="", flush=True)
            if match := re.match(r"(\S+\.py)::(.+?) (PASSED|FAILED|ERROR|SKIPPED)\b", line):
                file, test, outcome = match.groups()
                if file not in files:
                    yield from last_file()
                files.setdefault(file, Counter())[outcome] += 1
                if outcome in ("FAILED", "ERROR"):
                    yield f"`{test}`", "failed"
    yield from last_file()
    passed = sum(outcomes["PASSED"] for outcomes in files.values())
    if pytest.returncode or not passed:
        raise RuntimeError(f"pytest ended with status {pytest.returncode}, and {passed} tests passed.")


def _rows(part: str, device: str, weights: Path, images: str, deadline: float) -> Iterator[tuple[str, str]]:
    if part == "tests":
        yield from pytest_rows(device)
        return
    # These import mmseg, which takes seconds.
    from gpu.precision import precision_rows
    from gpu.timing import profile_rows, speed_rows
    from gpu.training import training_rows
    from speed.subjects import Subjects

    if part == "training":
        yield from training_rows(weights, device, deadline)
        return
    if not weights.exists():
        yield "Weights", "random, since there are no trained ones"
    subjects = Subjects(weights if weights.exists() else None, Path(images) if images else None, device)
    yield from dict(speed=speed_rows, precision=precision_rows, profile=profile_rows)[part](subjects)


def main(part: str, device: str, weights: str, images: str, out: str, deadline: str) -> None:
    with Path(out, f"{part}.tsv").open("a", encoding="utf-8") as file:
        for row in _rows(part, device, Path(weights), images, float(deadline)):
            print(*row, sep="\t", file=file, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
