"""`mmseg-vbll init`."""

import argparse
import shlex
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.check import print_reports
from mmseg_vbll.cli.options import add_image_options


def _run(options: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(options).items() if name not in ("run", "data", "more")}
    result = apis.init([options.data, *options.more], **flags)
    for subject, sentence in result.decisions.items():
        print(f"{subject:<12}{sentence}")
    print()
    print_reports(result.splits)
    config, checkpoint = (shlex.quote(str(path)) for path in (result.config, result.checkpoint))
    step, model = f"train {config}", f"{config} {checkpoint}"
    if result.frozen:
        step, model = f"fit {config} --out fitted", "fitted/config.py fitted/model.pth"
    print(f"\nCheck the masks in {result.contact_sheet}")
    print(f"Wrote {config}. Next:\n  mmseg-vbll {step}\n  mmseg-vbll predict {model} IMAGES --out review")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("init", help="write a config for images and masks, or a labelling tool's export")
    parser.add_argument("data", metavar="DATA", help="a folder, COCO's or YOLO's file, or a config; never changed")
    parser.add_argument(
        "more",
        metavar="MORE",
        nargs="*",
        default=[],
        help="further sources, joined by class name; later ones correct earlier ones",
    )
    parser.add_argument("--confirm", action="store_true", help="the drafts that you left unchanged are right")
    parser.add_argument("--out", required=True, metavar="CONFIG", help="the .py file to write")
    parser.add_argument("--overwrite", action="store_true", help="replace CONFIG")
    parser.add_argument("--skip-bad", action="store_true", help="leave out, and list, images that have a problem")

    data = parser.add_argument_group("the data, where it cannot be inferred from the files")
    data.add_argument(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="the names in the order of their values, or each as NAME=VALUE or NAME=R,G,B; or a file with one on "
        "each line; or their number",
    )
    data.add_argument(
        "--void",
        nargs="+",
        metavar="VALUE",
        help="mask values, or an export's classes, that mean no label; or `none`",
    )
    data.add_argument("--background", metavar="NAME", help="the class that Dice leaves out, or `none`")
    data.add_argument(
        "--undrawn",
        choices=("background", "void", "void-beside-strokes"),
        help="what lies where an export has no shape",
    )
    data.add_argument(
        "--train-on",
        nargs="+",
        default=(),
        metavar="FOLDER",
        help="folders to train on, though named like test sets",
    )
    data.add_argument(
        "--images", metavar="FOLDER", help="the images' folder, inside DATA or each split; for an export, anywhere"
    )
    data.add_argument("--masks", metavar="FOLDER", help="the masks' folder")
    data.add_argument("--mask-suffix", metavar="END", help="the suffix of the masks' names, such as _mask")
    data.add_argument("--mask-orientation", choices=("upright", "stored"), help="for photos with an EXIF rotation")
    add_image_options(data)
    data.add_argument(
        "--val-share", type=float, default=0.2, help="the share held out for validation (default: %(default)s)"
    )
    data.add_argument("--seed", type=int, default=0, help="for the split and the training (default: %(default)s)")

    model = parser.add_argument_group("the model and its training")
    model.add_argument(
        "--head", choices=("vbll", "t-vbll", "het-vbll"), default="het-vbll", help="(default: %(default)s)"
    )
    model.add_argument(
        "--backbone",
        default="mit-b0",
        metavar="NAME",
        help="dinov2-small (frozen, for few images), mit-b0 to mit-b5, a timm model such as resnet18, a folder "
        "from `convert`, or `none` for MiT-B0 with random weights (default: %(default)s)",
    )
    model.add_argument("--weights", metavar="FILE", help="the backbone's weights, in place of a download")
    model.add_argument("--scale", type=float, default=1.0, help="resize images by this (default: %(default)s)")
    model.add_argument("--crop", type=int, metavar="PIXELS", help="the side of the training crops")
    model.add_argument("--steps", type=int, help="training steps")
    model.add_argument(
        "--hardware", choices=("cpu", "gpu"), help="the hardware to plan the schedule for (default: this machine)"
    )
    parser.set_defaults(run=_run)
