"""`mmseg-vbll fit`."""

import argparse
import shlex
import sys
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.options import add_device
from mmseg_vbll.layers.posterior import VARIANTS


def _run(options: argparse.Namespace) -> int:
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


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("fit", help="give a trained stock model uncertainty, without training it again")
    parser.add_argument("config", metavar="CONFIG", help="a stock config, whose data is at hand")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to write config.py and model.pth")
    parser.add_argument("--keep-labels", action="store_true", help="predict the labels that the stock model does")
    parser.add_argument("--variant", choices=VARIANTS, default="het-vbll", help="(default: %(default)s)")
    parser.add_argument("--marginal", action="store_true", help="learn where labels are noisy; slower to predict")
    add_device(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier fit in DIR")
    parser.set_defaults(run=_run)
