"""Times `mmseg-vbll decide --help` against importing torch, each in a new process."""

import argparse
import statistics
import subprocess
import sys
import time

COMMANDS = {
    "mmseg-vbll decide --help": ["-m", "mmseg_vbll", "decide", "--help"],
    'python -c "import torch"': ["-c", "import torch"],
}


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="runs of each command (default: %(default)s)")
    repeats = parser.parse_args().repeats
    # The commands take turns, so that a busy moment slows both.
    rounds = [[seconds(arguments) for arguments in COMMANDS.values()] for _ in range(repeats)]
    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    print("| Command | Median time | Relative to torch |\n|---|---:|---:|")
    for name, median in zip(COMMANDS, medians, strict=True):
        print(f"| `{name}` | {median:.2f} s | {median / medians[-1]:.2f} |")


if __name__ == "__main__":
    main()
