"""`mmseg-vbll demo`."""

import argparse
from typing import Any

from mmseg_vbll import apis

_REGIONS = dict(
    ambiguous="gravel, labelled at random",
    unseen="animal, never seen in training",
    ordinary="everything else",
)


def _run(options: argparse.Namespace) -> int:
    result = apis.demo(options.out, steps=options.steps)
    print(f"\nmIoU on generated test scenes: {result.miou:.1f}\n")
    print(f"{'Mean of each map':<32}{'aleatoric':>10}{'epistemic':>11}{'novelty':>9}")
    for region, values in result.means.items():
        means = f"{values['aleatoric']:>10.3f}{values['epistemic']:>11.5f}{values['novelty']:>9.1f}"
        print(f"{_REGIONS[region]:<32}{means}")
    print(f"\nOpen {result.out_dir / 'index.html'}")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("demo", help="train and run a model on generated scenes, with no download")
    parser.add_argument("--out", default="demo", metavar="DIR", help="a new folder (default: %(default)s)")
    parser.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    parser.set_defaults(run=_run)
