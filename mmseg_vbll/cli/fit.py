"""`mmseg-vbll fit`."""

import argparse
import shlex
import sys
from collections.abc import Iterable
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.options import add_device

_VARIANTS = ("vbll", "t-vbll", "het-vbll")
_HOW_CHOSEN = {
    "val": "chosen on val",
    "train": "the default, since the config has no validation images",
}


def _print_choices(result: "apis.FitResult", keep_labels: bool) -> None:
    if result.second_weight is not None:
        weight = f"{result.second_weight:.2f}" if result.second_weight >= 0.01 else "almost 0"
        print(f"\nThe second opinion has a weight of {weight} in the mixture.")
    elif result.was_bayesian:
        print("\nThe model is Bayesian already, so its last layer was kept.")
    elif result.split != "cross-validation":
        print(f"\nEffective pixels an image: {result.effective_pixels:,} ({_HOW_CHOSEN[result.split]})")
        if result.scale_only and not keep_labels:
            print("The plain last layer was only rescaled, since fitting all of it did no better.")


def _row(title: str, cells: Iterable[object], digits: int = 2) -> None:
    shown = (f"{cell:.{digits}f}" if isinstance(cell, float) else str(cell or "–") for cell in cells)
    print(f"{title:<32}" + "".join(f"{cell:>9}" for cell in shown))


def _print_scores(result: "apis.FitResult") -> None:
    if result.after is None:
        print("\nNo score: only strokes or partial masks are held out, and those cannot score a model.")
        print("For one, add whole masks of other images with --add, or run `mmseg-vbll test` on some.")
        return
    columns = {name: scores for name in ("before", "after") if (scores := getattr(result, name))}
    title = f"On a sample of {result.split} pixels"
    if result.before is None:
        title = "On whole held-out masks"
    elif result.split == "cross-validation":
        title = "On cross-validated pixels"
    if comparison := result.comparison:
        title = f"On the same {comparison.images} held-out image{'s' * (comparison.images > 1)}"
    print()
    _row(title, columns if result.before else [" "])
    for name, digits in (("mIoU", 2), ("NLL", 4), ("ECE", 4)):
        _row(name, (getattr(scores, name.lower()) for scores in columns.values()), digits)
    if comparison:
        for name, iou in comparison.iou.items():
            _row(f"IoU of {name}"[:31], iou)
        counts = (
            f"Fewer pixels are wrong on {comparison.improved} of the images, and more on {comparison.worsened}"
        )
        print(counts + (", which may be chance." if comparison.may_be_chance else "."))
        if any(before is None for before, _ in comparison.iou.values()):
            print(
                "– means that the model or the masks lack the class. The first three rows leave out new classes."
            )
    elif result.sources:
        print("The earlier model has learned from those images. To compare the two, add whole masks of others.")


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
        add=options.add,
        confirm=options.confirm,
    )
    for subject, sentence in result.sources.items():
        print(f"{subject:<12}{sentence}")
    _print_choices(result, options.keep_labels)
    _print_scores(result)
    if result.forecast:
        print(f"\n{result.forecast} See {result.plot}.")
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    files = shlex.join([str(result.config), str(result.checkpoint)])
    print(f"\nNext: mmseg-vbll predict {files} IMAGES --out DIR")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("fit", help="give a model uncertainty maps, without training its backbone")
    parser.add_argument("config", metavar="CONFIG", help="a config, whose data is at hand; or a model's folder")
    parser.add_argument("checkpoint", metavar="CHECKPOINT", nargs="?", help="none is needed for a frozen backbone")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to write config.py and model.pth")
    parser.add_argument(
        "--add",
        nargs="+",
        default=(),
        metavar="LABELS",
        help="new labels or corrected drafts, from which a model on a frozen backbone learns too",
    )
    parser.add_argument("--confirm", action="store_true", help="the drafts that you left unchanged are right")
    parser.add_argument(
        "--second-opinion",
        nargs="?",
        const=True,
        default=False,
        metavar="HUB_NAME_OR_FOLDER",
        help="pool the model with a frozen DINOv2 (default: facebook/dinov2-small)",
    )
    parser.add_argument("--keep-labels", action="store_true", help="predict the labels that the given model does")
    parser.add_argument("--variant", choices=_VARIANTS, default="het-vbll", help="(default: %(default)s)")
    parser.add_argument("--marginal", action="store_true", help="learn where labels are noisy; slower to predict")
    add_device(parser)
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier fit in DIR")
    parser.set_defaults(run=_run)
