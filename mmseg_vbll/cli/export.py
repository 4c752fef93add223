"""`mmseg-vbll export`."""

import argparse
import sys
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.options import add_scale


def _run(options: argparse.Namespace) -> int:
    print("Tracing the model and checking the graph, which can take minutes.", file=sys.stderr)
    result = apis.export(
        options.config,
        options.checkpoint,
        options.out,
        scale=options.scale,
        labels_only=options.labels_only,
        overwrite=options.overwrite,
    )
    sizes = ", ".join(f"{width}×{height}" for height, width in result.sizes)
    bands = f"N×H×W×{len(result.bands)} floats of bands {' '.join(map(str, result.bands))} in their own units"
    image = bands if result.bands else "N×H×W×3 RGB bytes"
    print(f"Wrote {result.path}: from `image`, {image}, to {', '.join(result.outputs)}.")
    if options.labels_only:
        print(f"At {sizes} pixels, onnxruntime's labels are `predict`'s.")
    else:
        print(f"At {sizes} pixels, onnxruntime's maps differ from `predict`'s by at most {result.difference:.0e}.")
    for step in result.left_out:
        settings = ", ".join(f"{name}={value!r}" for name, value in step.items() if name != "type")
        print(f"Make those bytes of a file as {step['type']}({settings}) does.")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("export", help="write one ONNX graph, from an image to labels and maps")
    parser.add_argument("config", metavar="CONFIG")
    parser.add_argument("checkpoint", metavar="CHECKPOINT")
    parser.add_argument("--out", required=True, metavar="FILE.onnx", help="where to write")
    add_scale(parser)
    parser.add_argument("--labels-only", action="store_true", help="leave out the maps, which is faster")
    parser.add_argument("--overwrite", action="store_true", help="replace that file")
    parser.set_defaults(run=_run)
