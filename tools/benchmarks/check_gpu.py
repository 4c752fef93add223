"""Check a GPU machine in under 10 minutes, with no network, and write a Markdown table of the results.

Each part runs in a process of its own under a time limit, so one that fails or hangs loses none of the others.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

#: Each part's title, and its share of the time. The last two use the weights that CamVid leaves.
_PARTS = dict(
    tests=("Tests", 0.3), camvid=("CamVid", 0.42), precision=("Mixed precision", 0.1), speed=("Speed", 0.18)
)


def run_part(command: Sequence[object], log: Path, limit: float) -> str | None:
    """Run a command with its output in `log`. Returns why it failed, or None."""
    path = os.pathsep.join(filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]))
    with log.open("w") as file:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=file,
            stderr=subprocess.STDOUT,
            env=os.environ | dict(PYTHONPATH=path, HF_HUB_OFFLINE="1"),
            start_new_session=True,
        )
    try:
        status = process.wait(limit)
    except subprocess.TimeoutExpired:
        return f"stopped at its limit of {limit:.0f} s"
    finally:
        # Its data loaders too, which would keep the GPU's memory.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    lines = log.read_text(errors="replace").strip().splitlines()
    # A traceback's last unindented line that names an error says more than CUDA's advice after it.
    errors = [line for line in lines if "Error:" in line and not line.startswith(" ")]
    return f"exit status {status}: {(errors or lines or ['no output'])[-1]}" if status else None


def table_line(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def check(commands: dict[str, Sequence[object]], out: Path, heading: str, seconds: float) -> bool:
    """Run the parts, and rewrite `report.md` after each. Returns whether all passed.

    A part may use the time that earlier ones left. Its limit is added to its command.
    """
    deadline, shares = time.monotonic(), sum(_PARTS[name][1] for name in commands)
    text, passed = f"# {heading}\n\n{table_line('Part', 'What', 'Result')}|---|---|---|\n", True
    for name, command in commands.items():
        (title, share), rows, start = _PARTS[name], out / f"{name}.tsv", time.monotonic()
        deadline += seconds * share / shares
        limit = deadline - start
        print(f"{title}: at most {limit:.0f} s", file=sys.stderr, flush=True)
        rows.write_text("")
        failure = run_part([*command, limit], out / f"{name}.log", limit)
        outcome = f"**Failed**, {failure} (see {name}.log)" if failure else "Passed"
        text += table_line(f"**{title}**", f"{time.monotonic() - start:.0f} s", outcome)
        text += "".join(table_line("", *row.split("\t")) for row in rows.read_text("utf-8").splitlines())
        (out / "report.md").write_text(text, "utf-8")
        passed &= failure is None
    print(text)
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--camvid", type=Path, default=Path("data/camvid"), help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/check_gpu"), help="default: %(default)s")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs small versions")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--minutes", type=float, default=9.5, help="for all the parts (default: %(default)s)")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error("--minutes must be above 0.")
    if "camvid" in options.only and not (options.camvid / "trainannot").is_dir():
        parser.error(
            f"{options.camvid} has no trainannot folder. Give CamVid's folder with --camvid, "
            "or do without it: --only tests precision speed."
        )
    if options.device == "cpu":
        # mmengine takes a GPU wherever it sees one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        hardware = f"{torch.get_num_threads()} CPU threads, at reduced sizes"
    elif torch.cuda.is_available():
        hardware = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        parser.error(f"torch {torch.__version__} sees no GPU. Check `nvidia-smi`, or give --device cpu.")
    options.out.mkdir(parents=True, exist_ok=True)
    settings = (options.device, options.camvid.resolve(), options.out.resolve())
    commands: dict[str, Sequence[object]] = {
        name: [sys.executable, "-m", "gpu.parts", name, *settings] for name in _PARTS if name in options.only
    }
    sys.exit(not check(commands, options.out, f"{hardware}, torch {torch.__version__}", 60 * options.minutes))


if __name__ == "__main__":
    main()
