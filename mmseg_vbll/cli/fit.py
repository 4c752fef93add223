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
        second_opinion=options.second_opinion,
    )
    how = {"val": "chosen on val", "train": "the default, since the config has no validation images"}
    if result.second_weight is not None:
        weight = f"{result.second_weight:.2f}" if result.second_weight >= 0.01 else "almost 0"
        print(f"\nThe second opinion has a weight of {weight} in the mixture.")
    elif result.was_bayesian:
        print("\nThe model is Bayesian already, so its last layer was kept.")
    else:
        reason = how.get(result.split, "cross-validated")
        print(f"\nEffective pixels an image: {result.effective_pixels:,} ({reason})")
        if result.scale_only and not options.keep_labels:
            print("The plain last layer was only rescaled, since fitting all of it did no better.")
    if result.before is None or result.after is None:
        print("\nThe masks hold only strokes, which cannot score a model. Run `mmseg-vbll test` on whole masks.")
    else:
        pixels = "held-out" if result.split == "cross-validation" else result.split
        print(f"\n{f'On a sample of {pixels} pixels':<32}{'before':>9}{'after':>9}")
        for name, digits in (("mIoU", 2), ("NLL", 4), ("ECE", 4)):
            before, after = (getattr(scores, name.lower()) for scores in (result.before, result.after))
            print(f"{name:<32}{before:>9.{digits}f}{after:>9.{digits}f}")
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(
        f"\nNext: mmseg-vbll predict {shlex.join(map(str, (result.config, result.checkpoint)))} IMAGES --out DIR"
    )
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("fit", help="give a model uncertainty maps, without training its backbone")
    parser.add_argument("config", metavar="CONFIG", help="a config, whose data is at hand")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", nargs="?", help="none is needed for a frozen backbone")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to write config.py and model.pth")
    parser.add_argument(
        "--second-opinion",
        nargs="?",
        const=True,
        default=False,
        metavar="HUB_NAME_OR_FOLDER",
        help="pool the model with a frozen DINOv2 (default: facebook/dinov2-small)",
    )
    parser.add_argument("--keep-labels", action="store_true", help="predict the labels that the given model does")
    parser.add_argument("--variant", choices=VARIANTS, default="het-vbll", help="(default: %(default)s)")
    parser.add_argument("--marginal", action="store_true", help="learn where labels are noisy; slower to predict")
    add_device(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier fit in DIR")
    parser.set_defaults(run=_run)
