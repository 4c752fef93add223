"""A model of 20 small CamVid frames, on frames enlarged 4 times and on a wide plain view."""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import median_filter

from mmseg_vbll import apis

_SIZE, _FACTOR, _VOID = (320, 227), 4, 11
_MAPS = ("total", "aleatoric", "epistemic", "confidence", "novelty", "unknown")


def _save(image: Image.Image, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{name}.png")


def _spread(folder: Path, count: int) -> list[Path]:
    files = sorted(folder.iterdir())
    return files[:: len(files) // count][:count]


def _mask(image: Path) -> Image.Image:
    return Image.open(f"{image.parent}annot/{image.stem}.png").resize(_SIZE, Image.Resampling.NEAREST)


def fitted_model(camvid: Path, work: Path) -> tuple[Path, Path]:
    """Fitted only if `work` does not hold it yet."""
    if not (work / "model/model.pth").exists():
        for file in _spread(camvid / "train", 20):
            _save(Image.open(file).resize(_SIZE, Image.Resampling.LANCZOS), work / "data/images", file.stem)
            _save(_mask(file), work / "data/masks", file.stem)
        apis.init(work / "data", work / "few.py", backbone="dinov2-small", void=[_VOID], overwrite=True)
        apis.fit(work / "few.py", None, work / "model")
    return work / "model/config.py", work / "model/model.pth"


def plain_view(size: Sequence[int]) -> np.ndarray:
    """Random grain like asphalt's. It has no period, so any in its maps is the model's."""
    frequency = np.hypot(np.fft.fftfreq(size[0])[:, None], np.fft.fftfreq(size[1]))
    grain = np.fft.ifft2(np.fft.fft2(np.random.default_rng(0).normal(size=size)) / (frequency + 0.1)).real
    return (110 + 12 * grain / grain.std()).clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)


def strongest_period(planes: Sequence[np.ndarray], shortest: float) -> tuple[float, float]:
    """The highest peak in the spectra of the rows and of the columns, over its surroundings, and its period."""
    peaks = []
    for lines in (np.concatenate(planes), np.concatenate([plane.T for plane in planes])):
        length = lines.shape[1]
        centred = (lines - lines.mean(1, keepdims=True)) * np.hanning(length)
        power = np.square(np.abs(np.fft.rfft(centred))).mean(0)
        ratios = power / median_filter(power, 11, mode="nearest")
        peaks += [(ratios[cycles], length / cycles) for cycles in range(6, int(length / shortest))]
    return max(peaks)


def sharpest_line(plane: np.ndarray) -> float:
    """The largest mean step between two rows or two columns, over the median step. A seam shows here."""
    steps = (np.abs(np.diff(lines[:, 16:-16])).mean(0) for lines in (plane, plane.T))
    return max(float(own.max() / np.median(own)) for own in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("camvid", type=Path, help="the folder with train, trainannot, test and testannot")
    parser.add_argument("work", type=Path, help="where the model is kept, for the next run")
    parser.add_argument("--images", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=2, help="the fastest counts (default: %(default)s)")
    options = parser.parse_args()
    model, files = fitted_model(options.camvid, options.work), _spread(options.camvid / "test", options.images)
    with tempfile.TemporaryDirectory() as name:
        root, scales = Path(name), dict(small=None, large=1 / _FACTOR)
        for file in files:
            small = Image.open(file).resize(_SIZE, Image.Resampling.LANCZOS)
            _save(small, root / "small", file.stem)
            _save(
                small.resize([_FACTOR * side for side in _SIZE], Image.Resampling.BICUBIC),
                root / "large",
                file.stem,
            )
        times: dict[str, list[float]] = {kind: [] for kind in scales}
        for kind, scale in [*scales.items()] * options.rounds:
            start = time.process_time()
            apis.predict(*model, root / kind, root / f"{kind}_run", scale=scale, overwrite=True)
            times[kind].append((time.process_time() - start) / len(files))
        labels, enlarged = (
            np.stack([np.asarray(Image.open(root / f"{kind}_run/labels/{file.stem}.png")) for file in files])
            for kind in scales
        )
        maps = [dict(np.load(root / f"large_run/maps/{file.stem}.npz")) for file in files]

    truth, (before, after) = np.stack([np.asarray(_mask(file)) for file in files]), map(min, times.values())
    print(f"Right pixels at the training size: {np.mean((labels == truth)[truth != _VOID]):.1%}")
    print(f"Labels that agree: {np.mean(labels.repeat(_FACTOR, 1).repeat(_FACTOR, 2) == enlarged):.1%}")
    print(f"CPU seconds an image: {before:.2f}, and enlarged {after:.2f} ({after / before:.2f} times)\n")
    wide = apis.Inferencer(*model, scale=1)(plain_view((720, 1280)))
    print("| Map | Enlarged: peak (period) | Wide: peak (period) | Wide: sharpest line |\n|---|--:|--:|--:|")
    for key in _MAPS:
        # Periods under two of the network's own pixels are only those of enlarging.
        peaks = strongest_period([own[key] for own in maps], 2 * _FACTOR), strongest_period([wide[key]], 2)
        cells = " | ".join(f"{ratio:.1f} ({period:.0f} px)" for ratio, period in peaks)
        print(f"| `{key}` | {cells} | {sharpest_line(wide[key]):.1f} |")


if __name__ == "__main__":
    main()
