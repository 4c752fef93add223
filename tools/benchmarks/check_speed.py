"""How fast `check` reads 640×640 images with COCO polygons, and how its time and memory grow with the file.

    python tools/benchmarks/check_speed.py

Each size is checked in a new process, on generated data. The images are links to 50 photo-like JPEG files, so the
disk's cache holds them. To keep a run short, only the first --images images of each file are decoded and drawn;
reading the whole COCO file and pairing all its images is timed apart from that.
"""

import argparse
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cv2
import numpy as np

SIDE, CLASSES, PHOTOS, POINTS = 640, 20, 50, 24
#: COCO has about seven.
SHAPES_PER_IMAGE = 10


def write_export(root: Path, annotations: int) -> None:
    rng, count = np.random.default_rng(0), annotations // SHAPES_PER_IMAGE
    for index in range(count):
        if index < PHOTOS:
            smooth = cv2.resize(rng.uniform(0, 255, (20, 20, 3)), (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
            photo = (smooth + rng.normal(0, 6, (SIDE, SIDE, 1))).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(root / f"{index}.jpg"), photo, [cv2.IMWRITE_JPEG_QUALITY, 85])
        else:
            os.link(root / f"{index % PHOTOS}.jpg", root / f"{index}.jpg")
    angles = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    outlines = [
        json.dumps(
            (rng.uniform(100, 540, 2) + circle * rng.uniform(50, 100, (POINTS, 1))).round(2).ravel().tolist()
        )
        for _ in range(997)
    ]
    images = [dict(id=index, file_name=f"{index}.jpg", height=SIDE, width=SIDE) for index in range(count)]
    categories = [dict(id=index, name=f"class_{index}") for index in range(CLASSES)]
    with (root / "instances.json").open("w") as file:
        file.write(f'{{"images": {json.dumps(images)}, "categories": {json.dumps(categories)}, "annotations": [')
        for index in range(count * SHAPES_PER_IMAGE):
            file.write(
                f'{"," * bool(index)}{{"id": {index}, "image_id": {index % count}, "iscrowd": 0, '
                f'"category_id": {index % CLASSES}, "area": 17000.5, "bbox": [1.5, 2.5, 150.5, 150.5], '
                f'"segmentation": [{outlines[index % len(outlines)]}]}}'
            )
        file.write("]}")


def timed_check(root: Path, images: int) -> tuple[float, float, float, float]:
    """Seconds for the file, images a second by the clock and by CPU time, and the peak memory in GiB."""
    from mmseg_vbll import apis
    from mmseg_vbll.datasets import validation

    dataset = dict(
        type="ExportDataset",
        format="coco",
        data_root=str(root),
        metainfo=dict(classes=["background", *(f"class_{index}" for index in range(CLASSES))]),
        indices=images,
        pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadAnnotations")],
    )
    (root / "config.py").write_text(f"model = dict()\ntrain_dataloader = dict(dataset={dataset!r})\n")
    check, scan_pairs, spent = apis.check, validation.scan_pairs, []

    def timed(*arguments: object) -> object:
        clock, cpu = time.perf_counter(), time.process_time()
        stats = scan_pairs(*arguments)  # type: ignore[arg-type]
        spent.extend([time.perf_counter() - clock, time.process_time() - cpu])
        return stats

    validation.scan_pairs = timed  # type: ignore[assignment]
    start = time.perf_counter()
    result = check(root / "config.py")
    seconds = time.perf_counter() - start
    if result.problems or result.splits[0].images != images:
        raise RuntimeError(f"The check failed: {result.problems}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    return seconds - spent[0], images / spent[0], images / spent[1], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--annotations", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--images", type=int, default=500, help="how many images of each file to decode and draw")
    options = parser.parse_args()
    print("| Annotations | File, MiB | Seconds for the file | Images a second | Images a CPU-second | Peak GiB |")
    print("|---:|---:|---:|---:|---:|---:|")
    for count in options.annotations:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            write_export(Path(folder), count)
            size = (Path(folder) / "instances.json").stat().st_size / 2**20
            images = min(options.images, count // SHAPES_PER_IMAGE)
            seconds, rate, cpu_rate, peak = pool.submit(timed_check, Path(folder), images).result()
        print(
            f"| {count:,} | {size:,.0f} | {seconds:.1f} | {rate:.0f} | {cpu_rate:.0f} | {peak:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
