"""Times a training step and a prediction under each of OpenMP's ways to wait, idle and beside busy processes."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

CONFIG = Path(__file__).parents[2] / "configs/segformer/segformer_mit-b0-het-vbll_1xb4-3k_camvid-180x240.py"
CANDIDATES = ("unset", "OMP_WAIT_POLICY=PASSIVE", "GOMP_SPINCOUNT=1000", "GOMP_SPINCOUNT=10000")
COLUMNS = ("Step, idle", "Prediction, idle", "Step, busy", "Prediction, busy")


def median_time(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(seconds: float, busy: int) -> list[float]:
    """The times of COLUMNS. OpenMP reads its settings once, so each candidate needs a process of its own."""
    from mmseg_vbll.inference.loading import build_model, read_config  # isort: skip
    import torch
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    cfg = read_config(CONFIG)
    cfg.model.decode_head.dataset_size = 10_000
    model, images, frame = build_model(cfg), torch.randn(2, 3, 180, 240), torch.randn(1, 3, 360, 480)
    samples = [SegDataSample(gt_sem_seg=PixelData(data=torch.randint(11, (1, 180, 240)))) for _ in images]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def step() -> None:
        optimizer.zero_grad()
        model.parse_losses(model.train().loss(images, samples))[0].backward()
        optimizer.step()

    calls = step, torch.no_grad()(lambda: model.eval().predict(frame))
    for call in calls:
        call()
    times = [median_time(call, seconds) for call in calls]
    with ExitStack() as others:
        for _ in range(busy):
            others.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        return times + [median_time(call, seconds) for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("candidates", nargs="*", default=CANDIDATES, metavar="NAME=VALUE")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure (default: %(default)s)")
    parser.add_argument("--busy", type=int, default=2, help="how many other processes (default: %(default)s)")
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.seconds, options.busy)))

    clean = {
        name: value for name, value in os.environ.items() if not name.startswith(("OMP", "GOMP", "MKL", "KMP"))
    }
    command = [sys.executable, "-W", "ignore", __file__, "--measure", *sys.argv[1:]]
    print(f"| Setting | {' | '.join(COLUMNS)} |\n|---|{'---:|' * len(COLUMNS)}")
    for candidate in options.candidates:
        name, _, value = candidate.partition("=")
        printed = subprocess.check_output(command, env=clean | ({name: value} if value else {}), text=True)
        times = json.loads(printed.splitlines()[-1])
        print(f"| {candidate} | {' | '.join(f'{1000 * own:.0f} ms' for own in times)} |", flush=True)


if __name__ == "__main__":
    main()
