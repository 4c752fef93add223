"""Argument parsing and printing. Exit status: 0 done, 1 some inputs failed, 2 nothing could be done."""

import argparse
import shlex
import sys
import traceback
from collections.abc import Sequence

from mmseg_vbll import apis
from mmseg_vbll.errors import VBLLError
from mmseg_vbll.layers.posterior import VARIANTS
from mmseg_vbll.version import __version__

_STOCK_SCRIPTS = dict(train=apis.train, test=apis.test)
_DEVICE_HELP = "such as cpu or cuda:1 (default: a GPU, if there is one)"
_REGIONS = dict(
    ambiguous="gravel, labelled at random",
    unseen="animal, never seen in training",
    ordinary="everything else",
)


def _demo(options: argparse.Namespace) -> int:
    result = apis.demo(options.out, steps=options.steps)
    print(f"\nmIoU on generated test scenes: {result.miou:.1f}\n")
    print(f"{'Mean of each map':<32}{'aleatoric':>10}{'epistemic':>11}{'novelty':>9}")
    for region, values in result.means.items():
        means = f"{values['aleatoric']:>10.3f}{values['epistemic']:>11.5f}{values['novelty']:>9.1f}"
        print(f"{_REGIONS[region]:<32}{means}")
    print(f"\nOpen {result.out_dir / 'index.html'}")
    return 0


def _fit(options: argparse.Namespace) -> int:
    result = apis.fit(
        options.config,
        options.checkpoint,
        options.out,
        variant=options.variant,
        marginal=options.marginal,
        keep_labels=options.keep_labels,
        device=options.device,
        overwrite=options.overwrite,
    )
    how = "chosen on val" if result.split == "val" else "the default, since the config has no validation images"
    print(f"\nEffective pixels an image: {result.effective_pixels:,} ({how})")
    if result.scale_only and not options.keep_labels:
        print("The stock last layer was only rescaled, since fitting all of it did no better.")
    print(f"\n{f'On a sample of {result.split} pixels':<28}{'before':>9}{'after':>9}")
    worse = []
    for name, digits, better in (("mIoU", 2, max), ("NLL", 4, min), ("ECE", 4, min)):
        before, after = (round(getattr(scores, name.lower()), digits) for scores in (result.before, result.after))
        print(f"{name:<28}{before:>9.{digits}f}{after:>9.{digits}f}")
        worse += [name] if better(before, after) != after else []
    if worse:
        advice = (
            "--keep-labels keeps mIoU as it was" if "mIoU" in worse else "`mmseg-vbll test` scores every pixel"
        )
        print(f"Warning: {' and '.join(worse)} got worse. {advice}.", file=sys.stderr)
    print(
        f"\nNext: mmseg-vbll predict {shlex.join(map(str, (result.config, result.checkpoint)))} IMAGES --out DIR"
    )
    return 0


def _predict(options: argparse.Namespace) -> int:
    result = apis.predict(
        options.config,
        options.checkpoint,
        options.inputs,
        options.out,
        outputs=[name for name in options.write.split(",") if name],
        probs=options.probs,
        native_size=options.native_size,
        bfloat16=options.bfloat16,
        compiled=options.compile,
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

    fit = commands.add_parser("fit", help="give a trained stock model uncertainty, without training it again")
    fit.add_argument("config", metavar="CONFIG", help="a stock config, whose data is at hand")
    fit.add_argument("checkpoint", metavar="CHECKPOINT")
    fit.add_argument("--out", required=True, metavar="DIR", help="where to write config.py and model.pth")
    fit.add_argument("--keep-labels", action="store_true", help="predict the labels that the stock model does")
    fit.add_argument("--variant", choices=VARIANTS, default="het-vbll", help="(default: %(default)s)")
    fit.add_argument("--marginal", action="store_true", help="learn where labels are noisy; slower to predict")
    fit.add_argument("--device", help=_DEVICE_HELP)
    fit.add_argument("--overwrite", action="store_true", help="replace an earlier fit in DIR")
    fit.set_defaults(run=_fit)

    predict = commands.add_parser("predict", help="write labels, maps and panels for unlabelled images")
    predict.add_argument("config", metavar="CONFIG")
    predict.add_argument("checkpoint", metavar="CHECKPOINT")
    predict.add_argument("inputs", nargs="+", metavar="INPUT", help="image files, or folders to search")
    predict.add_argument("--out", required=True, metavar="DIR", help="where to write")
    predict.add_argument("--write", default="labels,maps,panels", metavar="LIST", help="(default: %(default)s)")
    predict.add_argument("--native-size", action="store_true", help="slide windows over images, unresized")
    predict.add_argument("--bfloat16", action="store_true", help="faster on recent hardware, and less exact")
    predict.add_argument("--compile", action="store_true", help="use torch.compile, which needs a compiler")
    predict.add_argument("--probs", action="store_true", help="also store each class's probability")
    predict.add_argument("--device", help=_DEVICE_HELP)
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
