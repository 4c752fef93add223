"""`mmseg-vbll convert`."""

import argparse
import shlex
from typing import Any

from mmseg_vbll import apis


def _run(options: argparse.Namespace) -> int:
    result = apis.convert(
        options.source,
        options.out,
        data=options.data,
        keep_pipelines=options.keep_pipelines,
        overwrite=options.overwrite,
        preprocessor=options.preprocessor,
    )
    compared = "logits" if result.has_decoder else "encoder's features"
    print(f"The {compared} differ from those of transformers by at most {result.difference:.0e} on a test image.")
    config, checkpoint, folder = (
        shlex.quote(str(path)) for path in (result.config, result.checkpoint, options.out)
    )
    if not result.has_decoder:
        step = f"train {config}" if options.data else f"init DATA --out CONFIG --backbone {folder}"
        print(f"The source has no decoder, so it needs training.\nNext: mmseg-vbll {step}")
    elif options.data:
        print(f"Next: mmseg-vbll fit {config} {checkpoint} --out DIR")
    else:
        print(f"Next: mmseg-vbll predict {config} {checkpoint} IMAGES --out DIR")
        print("`fit` and `train` need labelled images: convert with --data CONFIG.")
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("convert", help="turn a transformers SegFormer into a config and a checkpoint")
    parser.add_argument("source", metavar="SOURCE", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="where to write config.py and model.pth")
    parser.add_argument("--data", metavar="CONFIG", help="take the datasets and the schedule from this config")
    parser.add_argument("--keep-pipelines", action="store_true", help="resize and crop as that config does")
    parser.add_argument(
        "--preprocessor", metavar="FROM", help="a file, folder or hub name with the image processor, or `default`"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier conversion in DIR")
    parser.set_defaults(run=_run)
