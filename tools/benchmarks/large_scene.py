"""Time and peak memory of `predict` on a large tiled GeoTIFF, a mosaic of images, with random weights."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from mmengine import Config
from PIL import Image

from mmseg_vbll import apis
from mmseg_vbll.apis.prediction.inputs import find_inputs
from mmseg_vbll.io.geotiff import TILE, Grid, geotiff_writer
from speed.measuring import gibibytes, in_new_process, seconds
from speed.subjects import Subjects
from speed.whole_runs import save_model

_PATCH = 2 * TILE


class _Narrow(Subjects):
    """A SegFormer so small that the time goes to the maps and the files."""

    def config(self, classes: int, bayesian: bool = True) -> Config:
        cfg = super().config(classes, bayesian)
        cfg.model.backbone.update(embed_dims=8, num_layers=[1] * 4, mlp_ratio=1, sr_ratios=[32, 16, 8, 4])
        cfg.model.decode_head.update(in_channels=[8, 16, 40, 64], channels=16)
        return cfg


def write_scene(path: Path, images: Path, size: tuple[int, int]) -> None:
    """Its top left corner has no data."""
    crops = [Image.open(file).convert("RGB").crop((0, 0, _PATCH, _PATCH)) for file in find_inputs([images]).images]
    patches, rng = [np.asarray(crop).transpose(2, 0, 1) for crop in crops], np.random.default_rng(0)
    grid = Grid(size, "EPSG:32640", rasterio.Affine(0.5, 0, 330_000, 0, -0.5, 2_780_000))
    with geotiff_writer(path, grid, ["red", "green", "blue"], np.uint8, 0) as write:
        for top, left in itertools.product(*(range(0, side, _PATCH) for side in size)):
            patch = patches[rng.integers(len(patches))][:, : size[0] - top, : size[1] - left]
            write(top, left, patch * (top + left > min(size) // 4))


def _measure(config: Path, checkpoint: Path, scene: Path, out: Path) -> tuple[float, float, float]:
    def work() -> None:
        if failed := apis.predict(config, checkpoint, scene, out).failed:
            raise RuntimeError(failed)

    return seconds(work), time.process_time(), gibibytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of RGB images")
    parser.add_argument("--narrow", action="store_true", help="a far smaller network than SegFormer-B0")
    parser.add_argument("--classes", type=int, default=19, help="default: %(default)s")
    parser.add_argument("--size", type=int, nargs=2, default=(20_000, 20_000), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the scene and the run there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        scene, out = folder / "scene.tif", folder / "run"
        if out.exists():
            parser.error(f"{out} exists, and would be continued. Give --keep another folder.")
        write_scene(scene, options.images, tuple(options.size))
        files = save_model((_Narrow if options.narrow else Subjects)(None, None, "cpu"), folder, options.classes)
        wall, processor, peak = in_new_process(_measure, *files, scene, out)
        written = sum(file.stat().st_size for file in out.rglob("*")) / 2**30
    print(f"{wall:.0f} s, {processor:.0f} s of CPU time, {peak:.2f} GiB of memory, {written:.1f} GiB written")


if __name__ == "__main__":
    main()
