"""The folder that `predict`, the demo and UncertaintyMapHook all write."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import mmcv
import numpy as np
from mmseg.structures import SegDataSample
from PIL import Image

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.models.samples import MAP_FIELDS
from mmseg_vbll.version import __version__
from mmseg_vbll.visualization import draw_panel
from mmseg_vbll.visualization.page import render_page

FORMAT = "mmseg-vbll-outputs"
FORMAT_VERSION = 1

OUTPUT_FOLDERS = {"labels": ".png", "panels": ".png", "maps": ".npz"}
_FILES = ("scores.csv", "index.html", "run.json")


@dataclass(frozen=True)
class ImageRecord:
    """What a run remembers of an image once its maps are on disk."""

    name: str
    source: str
    scores: dict[str, float]
    epistemic_peak: float


def epistemic_limit(records: Sequence[ImageRecord]) -> float:
    """The top of a run's epistemic scale. Nine images in ten fit under it, so one outlier cannot dim all."""
    limit = np.quantile([record.epistemic_peak for record in records] or [0.0], 0.9)
    return max(float(f"{limit:.2g}"), 1e-9)


def is_output_folder(folder: Path) -> bool:
    try:
        return json.loads((folder / "run.json").read_bytes())["format"] == FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =cmd|… as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class OutputFolder:
    """Call `start`, `write` for each image, `write_panel` for each once all are known, and `finish`."""

    def __init__(self, root: Path, dataset_meta: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.root = root
        self._classes = [str(name) for name in dataset_meta["classes"]]
        self._palette = [[int(value) for value in colour] for colour in dataset_meta["palette"]]
        self._settings = settings

    def start(self, overwrite: bool) -> None:
        """Claim the folder. Only an earlier run's files are ever removed, and only with `overwrite`."""
        taken = [name for name in (*OUTPUT_FOLDERS, *_FILES) if (self.root / name).exists()]
        if taken and not is_output_folder(self.root):
            raise DataError(f"{self.root / taken[0]} exists and is not from mmseg-vbll. Choose another folder.")
        if taken and not overwrite:
            raise DataError(f"{self.root} holds an earlier run. Choose another folder, or add --overwrite.")
        self._write_run(complete=False)
        # An image's maps are written first, so they name all that even an interrupted run left.
        maps = self.root / "maps"
        for name in [path.relative_to(maps).as_posix().removesuffix(".npz") for path in maps.rglob("*.npz")]:
            for folder, suffix in OUTPUT_FOLDERS.items():
                (self.root / folder / f"{name}{suffix}").unlink(missing_ok=True)
        for name in ("scores.csv", "index.html"):
            (self.root / name).unlink(missing_ok=True)

    def write(self, name: str, sample: SegDataSample, probs: bool) -> ImageRecord:
        """Write one image's labels and maps."""
        if any(field not in sample for field in MAP_FIELDS.values()):
            raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
        maps = {key: sample.get(field).data[0].float().cpu().numpy() for key, field in MAP_FIELDS.items()}
        if not np.isfinite(maps["total"]).all():
            raise DataError(
                f"The maps of {sample.img_path} are not finite. Check the training log for a NaN loss."
            )
        scores = {key: float(values.mean()) for key, values in maps.items()}
        peak = float(np.quantile(maps["epistemic"], 0.999))
        if probs:
            maps["probs"] = sample.seg_logits.data.float().softmax(0).cpu().numpy()
        with self._create(f"maps/{name}.npz") as file:
            np.savez(file, **maps)

        labels = sample.pred_sem_seg.data[0].cpu().numpy()
        if len(self._classes) <= 256:
            picture = Image.fromarray(labels.astype(np.uint8))
            picture.putpalette([value for colour in self._palette for value in colour])
        else:
            picture = Image.fromarray(labels.astype(np.uint16))
        with self._create(f"labels/{name}.png") as file:
            # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
            picture.save(file, "PNG", bits=8)
        return ImageRecord(name, str(sample.img_path), scores, peak)

    def write_panel(self, record: ImageRecord, limit: float) -> np.ndarray:
        """Draw an image's panel from its files, with `limit` at the top of the epistemic scale."""
        image = mmcv.imread(record.source, channel_order="rgb")
        with Image.open(self.root / f"labels/{record.name}.png") as picture:
            labels = np.asarray(picture)
        with np.load(self.root / f"maps/{record.name}.npz") as maps:
            panel = draw_panel(image, labels, maps, self._classes, self._palette, limit)
        with self._create(f"panels/{record.name}.png") as file:
            Image.fromarray(panel).save(file, "PNG")
        return panel

    def finish(self, records: Sequence[ImageRecord], failed: Mapping[str, str]) -> None:
        """Write the table and the page, least certain image first, and mark the run complete."""
        records = sorted(records, key=lambda record: (-record.scores["total"], record.name))
        table = io.StringIO()
        writer = csv.writer(table)
        writer.writerow(["name", "source", *(f"mean_{key}" for key in MAP_FIELDS)])
        for record in records:
            scores = (f"{value:.6g}" for value in record.scores.values())
            writer.writerow([_as_text(record.name), _as_text(record.source), *scores])
        # Without the byte order mark, Excel misreads accents.
        self._write_text("scores.csv", "\ufeff" + table.getvalue())
        self._write_text("index.html", render_page(((record.name, record.scores) for record in records), failed))
        self._write_run(
            complete=True,
            images=len(records),
            epistemic_limit=epistemic_limit(records),
            failed=[dict(source=source, cause=cause) for source, cause in failed.items()],
        )

    def _write_run(self, **results: Any) -> None:
        run = dict(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            package_version=__version__,
            settings=self._settings,
            classes=self._classes,
            palette=self._palette,
        )
        self._write_text("run.json", json.dumps(run | results, indent=2) + "\n")

    def _write_text(self, name: str, text: str) -> None:
        with self._create(name) as file:
            file.write(text.encode(errors="backslashreplace"))

    @contextmanager
    def _create(self, name: str) -> Iterator[BinaryIO]:
        """A file that appears under its name only once it is whole."""
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{path.name}.part")
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
