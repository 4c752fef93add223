"""Argument parsing and printing. Exit status: 0 done, 1 some inputs failed, 2 nothing could be done."""

import argparse
import sys
import traceback
from collections.abc import Sequence

from mmseg_vbll import apis
from mmseg_vbll.errors import VBLLError
from mmseg_vbll.version import __version__

_STOCK_SCRIPTS = dict(train=apis.train, test=apis.test)
_REGIONS = dict(
    ambiguous="gravel, labelled at random",
    unseen="animal, never seen in training",
    ordinary="everything else",
)


def _demo(options: argparse.Namespace) -> int:
    result = apis.demo(options.out, steps=options.steps)
    print(f"\nmIoU on generated test scenes: {result.miou:.1f}\n")
    print(f"{'Mean entropy in nats':<32}{'aleatoric':>10}{'epistemic':>11}")
    for region, values in result.entropies.items():
        print(f"{_REGIONS[region]:<32}{values['aleatoric']:>10.3f}{values['epistemic']:>11.5f}")
    print(f"\nOpen {result.out_dir / 'index.html'}")
    return 0


def _predict(options: argparse.Namespace) -> int:
    result = apis.predict(
        options.config,
        options.checkpoint,
        options.inputs,
        options.out,
        probs=options.probs,
        device=options.device,
        overwrite=options.overwrite,
    )
    print(f"Images done: {result.images}. Failed: {len(result.failed)}. Other files skipped: {result.skipped}.")
    if not result.images:
        return 2
    print(f"Open {result.out_dir / 'index.html'}")
    return 1 if result.failed else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmseg-vbll", description="Uncertainty maps for MMSegmentation.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="train and run a model on generated scenes, with no download")
    demo.add_argument("--out", default="demo", metavar="DIR", help="a new folder (default: %(default)s)")
    demo.add_argument("--steps", type=int, default=400, help="training steps (default: %(default)s)")
    demo.set_defaults(run=_demo)

    for name in _STOCK_SCRIPTS:
        commands.add_parser(name, help=f"run mmseg's {name} script, with its flags")

    predict = commands.add_parser("predict", help="write labels, maps and panels for unlabelled images")
    predict.add_argument("config", metavar="CONFIG")
    predict.add_argument("checkpoint", metavar="CHECKPOINT")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="image files, or folders to search")
    predict.add_argument("--out", required=True, metavar="DIR", help="where to write")
    predict.add_argument("--probs", action="store_true", help="also store each class's probability")
    predict.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
    predict.add_argument("--overwrite", action="store_true", help="replace an earlier run in DIR")
    predict.set_defaults(run=_predict)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if arguments and arguments[0] in _STOCK_SCRIPTS:
            _STOCK_SCRIPTS[arguments[0]](arguments[1:])
            return 0
        options = _parser().parse_args(arguments)
        status: int = options.run(options)
        return status
    except (VBLLError, OSError) as error:
        print(f"mmseg-vbll: {error}", file=sys.stderr)
    except Exception:
        # Python's own status would be 1, which here promises that the other inputs are done.
        traceback.print_exc()
    return 2
