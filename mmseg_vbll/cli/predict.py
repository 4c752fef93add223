"""`mmseg-vbll predict`."""

import argparse
import sys
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.options import add_device, add_image_options, add_scale

# The flags that are keyword arguments of the same name.
_SAME_NAME = [
    "labels",
    "unknown",
    "void",
    "rule",
    "probs",
    "mask_values",
    "device",
    "overwrite",
    "scale",
    "native_size",
    "whole_image",
    "value_range",
    "bands",
    "picture_bands",
    "no_data",
    "bfloat16",
    "objects",
    "smoothing",
    "least_size",
    "fill_holes",
    "split",
]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _run(options: argparse.Namespace) -> int:
    result = apis.predict(
        options.config,
        options.checkpoint,
        options.inputs,
        options.out,
        outputs=_names(options.write),
        maps=_names(options.maps),
        compiled=options.compile,
        **{name: getattr(options, name) for name in _SAME_NAME},
        distributed=True,
    )
    # The first process reports. torchrun would stop it if another one failed.
    if result.rank:
        return 0
    earlier = f" ({result.reused} reused)" if result.reused else ""
    others = f"Failed: {len(result.failed)}. Other files skipped: {result.skipped}."
    print(f"Images done: {result.images}{earlier}. {others}")
    if "strokes_only.mIoU" in (result.metrics or {}):
        print("The masks hold only strokes, so they give no score of the model.")
    elif result.metrics:
        names = ("mIoU", "NLL", "ECE", "unknown.unknown_AP", "total.unknown_AP")
        print(
            " ".join(f"{name} {value:.4g}." for name in names if (value := result.metrics.get(name)) is not None)
        )
    if not result.images:
        return 2
    if result.objects:
        counts = ", ".join(f"{name} {count:,}" for name, count in result.objects.items())
        print(f"Objects: {counts}. See {result.out_dir / 'objects.csv'}.")
    if result.accepted is not None:
        print(f"Accept: {result.accepted:,}. Review: {result.images - result.accepted:,}.")
        print(result.promise or "The rule does not cover these images, so all go to review.")
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Open {result.out_dir / 'index.html'}")
    return 1 if result.failed else 0


def add_parser(commands: Any) -> None:
    # argparse's own usage puts the inputs last, where a flag with many values would take them.
    usage = "%(prog)s CONFIG CHECKPOINT INPUT [INPUT ...] --out DIR [flags, after the inputs]"
    parser = commands.add_parser(
        "predict", usage=usage, help="write labels, maps and a review page for any images"
    )
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="image files, or folders to search")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to write")
    parser.add_argument("--labels", metavar="PATH", help="masks or an export, to find errors and label mistakes")
    parser.add_argument("--rule", metavar="FILE", help="the rule.json of `decide`, to accept or review each image")
    parser.add_argument("--unknown", nargs="+", default=(), metavar="VALUE", help="labels of objects of no class")
    parser.add_argument("--void", nargs="+", default=(), metavar="VALUE", help="labels to leave out of the scores")
    parser.add_argument(
        "--write", default="labels,maps,panels,review", metavar="LIST", help="(default: %(default)s)"
    )
    parser.add_argument("--maps", default="", metavar="LIST", help="optional maps to add, such as max_logit")
    parser.add_argument("--mask-values", action="store_true", help="save labels as the masks' values, not indices")
    add_scale(parser)
    parser.add_argument("--native-size", action="store_true", help="slide windows over images, unresized")
    parser.add_argument("--whole-image", action="store_true", help="never slide windows over a large image")
    parser.add_argument("--bfloat16", action="store_true", help="faster on recent hardware, and less exact")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, which needs a compiler")
    parser.add_argument("--probs", action="store_true", help="also store each class's probability")
    add_image_options(parser)
    add_device(parser)
    parser.add_argument("--overwrite", action="store_true", help="start again, in place of an earlier run in DIR")
    objects = parser.add_argument_group("objects", "Their settings are learned from the model's labelled images.")
    objects.add_argument(
        "--objects",
        nargs="*",
        metavar="CLASS",
        help="find objects of these classes, or `unknown` (default: all but the background)",
    )
    objects.add_argument("--smoothing", type=float, metavar="PIXELS", help="blur the probabilities by this much")
    objects.add_argument("--least-size", type=int, metavar="PIXELS", help="drop objects with a smaller area")
    objects.add_argument("--fill-holes", type=int, metavar="PIXELS", help="fill holes of up to this area")
    objects.add_argument("--split", action=argparse.BooleanOptionalAction, help="cut touching objects apart")
    parser.set_defaults(run=_run)
