"""The bytes that `predict` writes for each image, once the images are shrunk to 64×48.

python tools/benchmarks/output_size.py CONFIG CHECKPOINT IMAGES [--scale F]
"""

import argparse
import tempfile
from pathlib import Path

from PIL import Image

from mmseg_vbll import cli


def _kilobytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file()) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("checkpoint")
    parser.add_argument("images", type=Path, help="a folder of images alone")
    parser.add_argument("--scale", help="as for `predict`")
    options = parser.parse_args()
    flags = ["--scale", options.scale] if options.scale else []
    paths = sorted(options.images.iterdir())
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as out:
        for path in paths:
            Image.open(path).resize((64, 48), Image.Resampling.LANCZOS).save(Path(inputs, f"{path.stem}.png"))
        if status := cli.main(["predict", options.config, options.checkpoint, inputs, "--out", out, *flags]):
            raise SystemExit(status)
        sizes = {kind.name: _kilobytes(kind) / len(paths) for kind in Path(out).iterdir() if kind.is_dir()}
        print(f"An input takes {_kilobytes(Path(inputs)) / len(paths):.1f} kB, and its outputs:")
        for name, size in (sizes | dict(all=sum(sizes.values()))).items():
            print(f"{size:8.1f} kB  {name}")
        print(f"The page and the tables take {_kilobytes(Path(out)):.0f} kB for all {len(paths)} images.")


if __name__ == "__main__":
    main()
