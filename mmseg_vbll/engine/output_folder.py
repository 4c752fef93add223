"""The folder that `predict`, the demo and UncertaintyMapHook all write."""

import csv
import io
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import mmcv
import numpy as np
from mmseg.structures import SegDataSample
from PIL import Image

from mmseg_vbll.engine.whole_files import create_whole
from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.models.samples import MAP_FIELDS
from mmseg_vbll.version import __version__
from mmseg_vbll.visualization import draw_panel
from mmseg_vbll.visualization.page import render_page
from mmseg_vbll.visualization.panel import tiles_of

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


def _read_run(folder: Path) -> dict[str, Any]:
    """The folder's run.json, or nothing if it has none of ours."""
    try:
        run = json.loads((folder / "run.json").read_bytes())
        return run if run["format"] == FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def is_output_folder(folder: Path) -> bool:
    return bool(_read_run(folder))


def _picture(path: str) -> np.ndarray | None:
    """None for what only the config's own loader can read, such as an array or a file in an object store."""
    try:
        return mmcv.imread(path, channel_order="rgb")
    except (OSError, cv2.error):
        return None


def _as_text(cell: str) -> str:
    """A spreadsheet would run a name such as =cmd|… as a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


class OutputFolder:
    """Call `start`, `write` for each image, `write_panel` for each once all are known, and `finish`.

    Args:
        root: the folder.
        dataset_meta: the `classes` and their `palette`.
        settings: what to record in run.json.
        outputs: which of `OUTPUT_FOLDERS` to write.
        probs: whether the maps include the K×H×W probabilities.
    """

    def __init__(
        self,
        root: Path,
        dataset_meta: Mapping[str, Any],
        settings: Mapping[str, Any],
        outputs: Collection[str] = tuple(OUTPUT_FOLDERS),
        probs: bool = False,
    ) -> None:
        for name in outputs:
            if name not in OUTPUT_FOLDERS:
                raise ConfigError(f"{name!r} is not an output. Choose from {', '.join(OUTPUT_FOLDERS)}.")
        if probs and "maps" not in outputs:
            raise ConfigError("The probabilities are stored with the maps. Write the maps too, or leave them out.")
        self.root, self.probs = root, probs
        self.outputs = [name for name in OUTPUT_FOLDERS if name in outputs]
        self._classes = [str(name) for name in dataset_meta["classes"]]
        self._palette = [[int(value) for value in colour] for colour in dataset_meta["palette"]]
        self._settings = dict(settings, outputs=self.outputs, probs=probs)
        self._names: list[str] = []

    def _path(self, kind: str, name: str) -> Path:
        return self.root / kind / f"{name}{OUTPUT_FOLDERS[kind]}"

    def _tiles_path(self, name: str) -> Path:
        """What an image's panel will show waits here until the run's colour scale is known."""
        return self.root / "panels" / f"{name}.tiles"

    def start(self, names: Iterable[str], overwrite: bool) -> None:
        """Claim the folder. Only an earlier run's files are ever removed, and only with `overwrite`."""
        taken = [name for name in (*OUTPUT_FOLDERS, *_FILES) if (self.root / name).exists()]
        earlier = _read_run(self.root)
        if taken and not earlier:
            raise DataError(f"{self.root / taken[0]} exists and is not from mmseg-vbll. Choose another folder.")
        if taken and not overwrite:
            raise DataError(f"{self.root} holds an earlier run. Choose another folder, or add --overwrite.")
        if earlier:
            self._write_text("run.json", json.dumps(earlier | dict(complete=False)))
        for name in earlier.get("names", ()):
            # An edited run.json must not reach outside the folder.
            if not Path(name).is_absolute() and ".." not in Path(name).parts:
                for path in (self._tiles_path(name), *(self._path(kind, name) for kind in OUTPUT_FOLDERS)):
                    path.unlink(missing_ok=True)
        for name in ("scores.csv", "index.html"):
            (self.root / name).unlink(missing_ok=True)
        self._names = list(names)
        self._write_run(complete=False)

    def write(self, name: str, sample: SegDataSample) -> ImageRecord:
        """Write one image's labels and maps."""
        if MAP_FIELDS["epistemic"] not in sample:
            raise ConfigError("The model gives no entropy maps. Set model.type='UncertaintyEncoderDecoder'.")
        present = {key: sample.get(field) for key, field in MAP_FIELDS.items() if field in sample}
        maps = {key: field.data[0].float().cpu().numpy() for key, field in present.items()}
        scores = {key: float(values.mean()) for key, values in maps.items()}
        if not np.isfinite(list(scores.values())).all():
            raise DataError(
                f"The maps of {sample.img_path} are not finite. Check the training log for a NaN loss."
            )
        labels = sample.pred_sem_seg.data[0].cpu().numpy()

        if "maps" in self.outputs:
            probs: dict[str, Any] = (
                dict(probs=sample.seg_logits.data.float().softmax(0).cpu().numpy()) if self.probs else {}
            )
            with create_whole(self._path("maps", name)) as file:
                np.savez(file, **maps, **probs)
        if "labels" in self.outputs:
            self._write_labels(name, labels)
        if "panels" in self.outputs:
            tiles: dict[str, Any] = tiles_of(_picture(sample.img_path), labels, maps)
            with create_whole(self._tiles_path(name)) as file:
                np.savez(file, **tiles)
        return ImageRecord(name, str(sample.img_path), scores, float(np.quantile(maps["epistemic"], 0.999)))

    def _write_labels(self, name: str, labels: np.ndarray) -> None:
        if len(self._classes) <= 256:
            picture = Image.fromarray(labels.astype(np.uint8))
            picture.putpalette([value for colour in self._palette for value in colour])
        else:
            picture = Image.fromarray(labels.astype(np.uint16))
        with create_whole(self._path("labels", name)) as file:
            # Pillow would pack a short palette into 1 to 4 bits a pixel, which some readers rescale.
            picture.save(file, "PNG", bits=8)

    def write_panel(self, record: ImageRecord, limit: float) -> np.ndarray:
        """Draw an image's panel, with `limit` at the top of the epistemic scale."""
        with np.load(self._tiles_path(record.name)) as tiles:
            panel = draw_panel(tiles["image"], tiles["labels"], tiles, self._classes, self._palette, limit)
        with create_whole(self._path("panels", record.name)) as file:
            Image.fromarray(panel).save(file, "PNG")
        self._tiles_path(record.name).unlink()
        return panel

    def finish(self, records: Sequence[ImageRecord], failed: Mapping[str, str]) -> None:
        """Write the table and the page, least certain image first, and mark the run complete."""
        records = sorted(records, key=lambda record: (-record.scores["total"], record.name))
        table = io.StringIO()
        writer = csv.writer(table)
        writer.writerow(["name", "source", *(f"mean_{key}" for key in (records[0].scores if records else ()))])
        for record in records:
            scores = (f"{value:.6g}" for value in record.scores.values())
            writer.writerow([_as_text(record.name), _as_text(record.source), *scores])
        # Without the byte order mark, Excel misreads accents.
        self._write_text("scores.csv", "\ufeff" + table.getvalue())
        cards = ((record.name, record.scores) for record in records)
        self._write_text("index.html", render_page(cards, failed, self.outputs))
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
        self._write_text("run.json", json.dumps(run | results | dict(names=self._names), indent=2) + "\n")

    def _write_text(self, name: str, text: str) -> None:
        with create_whole(self.root / name) as file:
            file.write(text.encode(errors="backslashreplace"))
