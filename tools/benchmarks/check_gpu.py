"""Time prediction and training beside stock mmseg on a GPU, and run the CUDA tests: offline, in under 10 minutes.

Each result is printed and saved as it comes. Each part runs in a process of its own under a time limit, so one
that fails or hangs loses none of the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import torch

#: Each part's title, and its share of the time. The later ones use the weights that training leaves.
_PARTS = dict(
    training=("Training", 0.21),
    speed=("Speed", 0.28),
    tests=("Tests", 0.33),
    precision=("Mixed precision", 0.09),
    profile=("Profile", 0.09),
)


def run_part(command: Sequence[object], log: Path, limit: float, poll: Callable[[], None]) -> str | None:
    """Run a command with its output in `log`, and call `poll` meanwhile. Returns why it failed, or None."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    end = time.monotonic() + limit
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | dict(PYTHONPATH=path, HF_HUB_OFFLINE="1"),
            start_new_session=True,
        )
    try:
        while (status := process.poll()) is None:
            if time.monotonic() > end:
                return f"stopped at its limit of {limit:.0f} s"
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            poll()
    finally:
        # Its data loaders too, which would keep the GPU's memory.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        poll()
    lines = log.read_text(errors="replace").strip().splitlines()
    # A traceback's last unindented line that names an error says more than CUDA's advice after it.
    errors = [line for line in lines if "Error:" in line and not line.startswith(" ")]
    return f"exit status {status}: {(errors or lines or ['no output'])[-1]}" if status else None


class _Report:
    """A Markdown table, of which each line goes at once to standard output and to `report.md`."""

    def __init__(self, out: Path, heading: str) -> None:
        self._out = out
        (out / "report.md").write_text("")
        self._write(f"# {heading}\n\n| Part | What | Result |\n|---|---|---|")

    def _write(self, text: str) -> None:
        print(text, flush=True)
        with (self._out / "report.md").open("a", encoding="utf-8") as file:
            print(text, file=file)

    def _add_row(self, *cells: str) -> None:
        self._write("| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |")

    def add_part(self, name: str, command: Sequence[object], limit: float) -> bool:
        """Run a part, with its deadline added to its command. Returns whether it passed."""
        title, rows, start, shown = _PARTS[name][0], self._out / f"{name}.tsv", time.time(), 0
        rows.write_text("")

        def show_new_rows() -> None:
            nonlocal shown
            # What follows the last line break is unfinished.
            for row in rows.read_text("utf-8", "replace").split("\n")[shown:-1]:
                self._add_row(title, *row.split("\t"))
                shown += 1

        failure = run_part([*command, start + limit], self._out / f"{name}.log", limit, show_new_rows)
        outcome = f"**Failed**, {failure} (see {name}.log)" if failure else "Passed"
        self._add_row(f"**{title}**", f"{time.time() - start:.0f} s of at most {limit:.0f}", outcome)
        return failure is None


def check(commands: dict[str, Sequence[object]], out: Path, heading: str, seconds: float) -> bool:
    """Run the parts, each of which may use the time that earlier ones left. Returns whether all passed."""
    deadline, shares = time.monotonic(), sum(_PARTS[name][1] for name in commands)
    report, passed = _Report(out, heading), True
    for name, command in commands.items():
        deadline += seconds * _PARTS[name][1] / shares
        passed &= report.add_part(name, command, deadline - time.monotonic())
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, help="time this Het-VBLL SegFormer-B0, and train none")
    parser.add_argument("--images", type=Path, help="a folder of images like its own (default: generated scenes)")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/check_gpu"), help="default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at tiny sizes")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the parts (default: %(default)s)")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be above 0.")
    for path in filter(None, (options.checkpoint, options.images)):
        if not path.exists():
            parser.error(f"{path} does not exist. Correct the path, or leave its flag out.")
    parts = [name for name in _PARTS if name in options.only and not (name == "training" and options.checkpoint)]
    if options.device == "cpu":
        # mmengine takes a GPU wherever it sees one.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
        hardware = "A rehearsal on the CPU, whose times mean nothing"
    elif torch.cuda.is_available():
        hardware = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        parser.error(f"torch {torch.__version__} sees no GPU. Check `nvidia-smi`, or give --device cpu.")
    options.out.mkdir(parents=True, exist_ok=True)
    # By device, so that a card never times what a rehearsal has left.
    weights = options.checkpoint or options.out / f"trained_on_{options.device}.pth"
    settings = (options.device, weights, options.images or "", options.out)
    commands: dict[str, Sequence[object]] = {
        name: [sys.executable, "-m", "gpu.parts", name, *settings] for name in parts
    }
    sys.exit(not check(commands, options.out, f"{hardware}; torch {torch.__version__}", 60 * options.minutes))


if __name__ == "__main__":
    main()
