"""Kills each command that writes, or fills its disk. Then checks earlier work, a later command and a rerun."""

import argparse
import contextlib
import functools
import gc
import hashlib
import os
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from interrupting import faults, scenarios
from interrupting.scenarios import SCENARIOS, Scenario
from mmseg_vbll.cli import main as run_here

Files = dict[str, str]
KINDS = ("Kills at a rename", "Kills at random", "Full disks")


def files_of(scenario: Scenario) -> Files:
    paths = (path for pattern in scenario.files for path in Path().glob(pattern))
    return {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def must_run(command: str, fault: faults.Fault | None = None) -> faults.Outcome:
    outcome = faults.run(command.split(), fault)
    if outcome.status:
        raise SystemExit(f"`{command}` failed with no fault:\n{outcome.printed[-3000:]}")
    return outcome


def problems_after(
    scenario: Scenario, fault: faults.Fault, is_kill: bool, old: Files, new: Files
) -> Iterator[str]:
    """Interrupt the command in the current folder, and yield what is wrong afterwards."""
    outcome = faults.run(scenario.command.split(), fault)
    if not is_kill and outcome.status:
        if "Traceback" in outcome.printed:
            yield f"a traceback: {outcome.printed[-1500:]}"
        elif not re.search(r"[./].*(No space left|too large)|(No space left|too large).*'.+'", outcome.printed):
            yield f"no cause, or no file: {outcome.printed[-300:]}"
    later = faults.run(scenario.later.split()) if scenario.later else None
    found = files_of(scenario)
    if later and ("Traceback" in later.printed or "starts at step 0" in later.printed):
        yield f"the later command: {later.printed[-600:]}"
    elif later and not scenario.together:
        if not later.status and found not in (old, new):
            yield "the later command takes a half-written folder"
    elif later and later.status and (old or not scenario.files or found == new):
        yield f"the later command refuses whole work: {later.printed[-300:]}"
    if scenario.together:
        is_whole = found == new or (found == old and outcome.status != 0)
    else:
        is_whole = old.keys() <= found.keys() and all(
            found[name] in (old.get(name), new.get(name)) for name in found
        )
    if not is_whole:
        yield f"the files are neither the old nor the new ones: {sorted(found)}"
    if found != new or not scenario.files or not scenario.together:
        again = faults.run(scenario.command.split())
        if again.status or files_of(scenario) != new:
            yield f"running it again does not finish the work: {again.printed[-300:]}"


def trials(whole: faults.Outcome, count: int, seed: int) -> Iterator[tuple[str, functools.partial]]:
    """Every rename, or a sample if there are more than four times `count`, and `count` of each other fault."""
    generator, renames, writes = random.Random(seed), whole.count("rename"), whole.count("write")
    for index in sorted(generator.sample(range(renames), min(renames, 4 * count))):
        yield KINDS[0], functools.partial(faults.kill_at_rename, index)
    for _ in range(count):
        yield KINDS[1], functools.partial(faults.kill_after, generator.uniform(0.01, whole.seconds))
    for index in sorted(generator.sample(range(writes), min(writes, count))):
        yield KINDS[2], functools.partial(faults.fill_disk_at_file, index)
    for _ in range(-(-count // 2)):
        yield KINDS[2], functools.partial(faults.limit_file_size, round(2 ** generator.uniform(7, 18)))


def restore(saved: Path, work: Path) -> None:
    """Configs hold absolute paths, so every trial runs in the same folder."""
    shutil.rmtree(work)
    os.chdir(shutil.copytree(saved, work))


def run_scenario(name: str, root: Path, count: int, seed: int) -> int:
    """Print the command's row, and return how many trials failed."""
    scenario, work = SCENARIOS[name], root / "work"
    restore(root / "start", work)
    for command in scenario.earlier:
        must_run(command)
    old, earlier = files_of(scenario), shutil.copytree(work, root / name)
    whole = must_run(scenario.command, faults.count_operations)
    new, tried, failed = files_of(scenario), dict.fromkeys(KINDS, 0), 0
    for kind, fault in trials(whole, count, seed):
        restore(earlier, work)
        problems = list(problems_after(scenario, fault, kind != KINDS[2], old, new))
        for problem in problems:
            print(f"{name}, {fault.func.__name__}({fault.args[0]:g}): {problem}", file=sys.stderr)
        tried[kind] += 1
        failed += bool(problems)
    print(f"| `{name}` | {' | '.join(map(str, tried.values()))} | {failed} |", flush=True)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--trials", type=int, default=4, help="of each kind of fault (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # A fork has no threads, and CUDA does not survive one.
    torch.set_num_threads(1)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # yapf's formatting of configs would take most of the time, and of the random kills.
    unformatted = mock.patch("mmengine.config.config.FormatCode", lambda text, **_: (text, False))
    with tempfile.TemporaryDirectory() as temporary, unformatted:
        root = Path(temporary).resolve()
        (root / "work").mkdir()
        os.chdir(root / "work")
        scenarios.write_data()
        if "convert" in options.only:
            scenarios.write_segformers()
        # In this process, so that the forks inherit what it imports.
        with contextlib.redirect_stdout(sys.stderr):
            run_here(["init", "data", "--out", "tiny.py", "--backbone", "none", "--steps", "20"])
        scenarios.narrow_configs()
        torch.optim.AdamW([torch.zeros(1)])
        must_run("train tiny.py --work-dir trained --cfg-options train_cfg.val_interval=20")
        shutil.copytree(root / "work", root / "start")
        # mmengine collects garbage for each dataset, which in a fork would copy every imported object.
        gc.freeze()
        print(f"| Command | {' | '.join(KINDS)} | Failed |\n|---|{'---:|' * (len(KINDS) + 1)}")
        return int(sum(run_scenario(name, root, options.trials, options.seed) for name in options.only) > 0)


if __name__ == "__main__":
    sys.exit(main())
