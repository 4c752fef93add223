"""`mmseg-vbll pick`."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from mmseg_vbll import apis

# As in `apis.pick`, which is not imported for --help.
_PURPOSES, _FORMATS = ("audit", "training"), ("png", "labelme", "coco", "cvat")


def _run(options: argparse.Namespace) -> int:
    folder, out = options.folder, options.out
    result = apis.pick(
        folder,
        options.count,
        options.purpose,
        out,
        format=options.format,
        seed=options.seed,
        window=options.window,
    )
    picked = f"{len(result.names):,} of {result.images:,} {'windows' if options.window else 'images'}"
    if options.format in ("labelme", "coco") and not result.has_objects:
        print("For one simple outline around each object, run `predict` with --objects first.")
    if options.purpose == "training":
        print(f"Chose {picked}. Correct the drafts in {out}, and add them to your training data.")
        print(f"For a few-image model: mmseg-vbll fit MODEL_DIR --add {shlex.quote(str(out))} --out DIR")
        return 0
    print(f"Drew {picked} at random" + (f", beside {result.earlier:,} drawn before." if result.earlier else "."))
    if result.replaced:
        print(f"They replace the {result.replaced:,} that this seed drew before. Another --seed adds to an audit.")
    command, needs_drafts = (
        f"mmseg-vbll decide {shlex.quote(folder)} --labels",
        options.window or result.has_objects,
    )
    if out:
        rest = (" EARLIER_LABELS" if result.earlier else "") + ("" if needs_drafts else " --min-dice 0.7")
        print(f"Correct the drafts in {out}, then run: {command} {shlex.quote(out)}{rest}")
        print("Add --confirm if you have checked them all, and some needed no correction.")
        if needs_drafts:
            return 0
    elif needs_drafts:
        print("Marks judge whole images. For objects and counts, add --out and correct the drafts.")
    page = Path(folder) / "index.html"
    print(f"{'Or mark' if out else 'Mark'} them in {page}, download audit.csv, then run: {command} audit.csv")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("pick", help="choose images to label, and export their predictions as drafts")
    parser.add_argument("folder", metavar="RUN", help="the folder that `predict` wrote")
    parser.add_argument("--count", required=True, type=int, metavar="N", help="how many images")
    parser.add_argument(
        "--for", required=True, choices=_PURPOSES, dest="purpose", help="a random audit, or informative images"
    )
    parser.add_argument("--out", metavar="DIR", help="a new folder for the drafts")
    parser.add_argument("--format", choices=_FORMATS, default="png", help="of the drafts (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="another seed adds to an audit")
    parser.add_argument(
        "--window", type=int, metavar="PIXELS", help="audit squares of this side inside large images"
    )
    parser.set_defaults(run=_run)
