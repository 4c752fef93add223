"""One image's files in a run's folder, and its record, which marks it as done."""

import json
import math
import os
import zipfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from mmseg_vbll.io import decoded_image
from mmseg_vbll.io.atomic import atomic_write
from mmseg_vbll.objects.finding import FoundObject
from mmseg_vbll.runs.block import MetricState
from mmseg_vbll.runs.edits import Edits, checksum_of
from mmseg_vbll.runs.spec import OUTPUTS

#: The suffix of a panel's tiles, which are kept until the run's colour scales are known.
TILES = ".tiles"
#: A georeferenced image has these outputs a second time, with this suffix.
GEOTIFF_OUTPUTS, GEOTIFF = ("labels", "maps"), ".tif"
#: The suffixes of the files that any image may have, by their folder.
SUFFIXES = OUTPUTS | dict(panels=(".png", TILES), records=(".npz",))


def has_only_tiffs(size: Sequence[int]) -> bool:
    """A PNG and an `.npz` can only be read whole, so an image that is too large for that gets neither."""
    return math.prod(size) > decoded_image.MAX_PIXELS


@dataclass(frozen=True)
class ImageRecord:
    """What a run keeps of a finished image. `records/` stores these fields by name.

    Attributes:
        name: its outputs' name.
        source: its file.
        size: its height and width.
        scores: its image-level scores, by name.
        classes: for each class that is predicted or in the mask, its index, share and mean of 1 − confidence.
        peaks: the colour scale limits that this image alone would have.
        disputes: its `disagreements` with the mask.
        stamp: changes with the input files.
        labels_checksum: of the label file as it was written.
        geotiff_checksum: of the labels' GeoTIFF.
        georeferenced: whether its labels and maps are written as TIFFs.
        version: the latest format version that its writer knew.
        class_dice: every class's expected Dice.
        counts: how its maps' values are distributed, for the page.
        class_missed: every class's probability where it is not predicted, as a share of the pixels.
        located: whether its objects have places on the Earth.
    """

    name: str
    source: str
    size: list[int]
    scores: dict[str, float]
    classes: list[list[float]]
    peaks: dict[str, float]
    disputes: list[list[float]] = field(default_factory=list)
    stamp: list[int] = field(default_factory=list)
    labels_checksum: int | None = None
    geotiff_checksum: int | None = None
    georeferenced: bool = False
    version: int = 1
    class_dice: list[float] = field(default_factory=list)
    counts: dict[str, Any] | None = None
    class_missed: list[float] = field(default_factory=list)
    located: bool = False


@dataclass(frozen=True)
class ImageFiles:
    """The files of the image `name` in the run's folder `root`."""

    root: Path
    name: str

    def path(self, kind: str, suffix: str | None = None) -> Path:
        """`kind` is a key of `SUFFIXES`, whose first suffix is the default."""
        return self.root / kind / f"{self.name}{suffix or SUFFIXES[kind][0]}"

    def paths(self) -> list[Path]:
        """All but GeoTIFFs. The record comes first, so that an image is not done once its files begin to go."""
        return [self.path(kind, suffix) for kind in reversed(SUFFIXES) for suffix in SUFFIXES[kind]]

    def awaits_panel(self) -> bool:
        return self.path("panels", TILES).exists()

    def has_outputs(self, outputs: Collection[str], record: ImageRecord) -> bool:
        """Whether every file of these outputs exists. A panel's tiles count as the panel."""
        paths = []
        for kind in outputs:
            if kind in GEOTIFF_OUTPUTS and record.georeferenced:
                paths.append(self.path(kind, GEOTIFF))
            if kind == "panels" and self.awaits_panel():
                continue
            if not (kind in GEOTIFF_OUTPUTS and has_only_tiffs(record.size)):
                paths += [self.path(kind, suffix) for suffix in OUTPUTS[kind]]
        return all(path.exists() for path in paths)

    def edited_labels(self, record: ImageRecord | None) -> list[Path]:
        """The label files that are not as they were written. With no record, any may have been edited."""
        written = {
            self.path("labels"): record and record.labels_checksum,
            self.path("labels", GEOTIFF): record and record.geotiff_checksum,
        }
        return [path for path, checksum in written.items() if checksum_of(path) not in (None, checksum)]

    def remove(self, edits: Edits) -> None:
        """Delete the files, after keeping a copy of any edited labels."""
        # An edited run.json must not reach outside the folder.
        if Path(self.name).is_absolute() or ".." in Path(self.name).parts:
            return
        record, paths = self.read_record(), self.paths()
        for path in self.edited_labels(record):
            edits.keep(path)
        # Beside other images' outputs, a GeoTIFF is the user's own. QGIS keeps statistics in the .aux.xml.
        if record and record.georeferenced:
            paths += [self.path(kind, GEOTIFF + more) for kind in GEOTIFF_OUTPUTS for more in ("", ".aux.xml")]
        for path in filter(os.path.isfile, paths):
            os.unlink(path)

    def write_record(
        self, record: ImageRecord, metric_state: MetricState, objects: Sequence[FoundObject] | None = None
    ) -> None:
        """Mark the image as done. The metric state is stored sparsely, since it is nearly all zeros."""
        # As bytes, since NumPy takes four for each character of a string.
        arrays: dict[str, Any] = dict(record=json.dumps(vars(record)).encode())
        if objects is not None:
            arrays["objects"] = json.dumps(list(map(vars, objects)), default=lambda shape: shape.wkt).encode()
        for (map_name, statistic), values in metric_state.items():
            used = np.flatnonzero(values != 0).astype(np.int32)
            parts = dict(shape=np.array(values.shape, int), places=used, values=values.ravel()[used])
            arrays |= {f"{map_name}:{statistic}:{part}": array for part, array in parts.items()}
        with atomic_write(self.path("records")) as file:
            np.savez(file, **arrays)

    def read_record(self) -> ImageRecord | None:
        """None if the record is missing or damaged."""
        try:
            with np.load(self.path("records")) as arrays:
                return ImageRecord(**json.loads(arrays["record"].item()))
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None

    def read_objects(self) -> list[FoundObject]:
        """Those of a finished image, in a run that has objects."""

        def as_object(row: dict[str, Any]) -> FoundObject:
            return FoundObject(**row | {name: shapely.from_wkt(row[name]) for name in ("outline", "location")})

        with np.load(self.path("records")) as arrays:
            return json.loads(arrays["objects"].item(), object_hook=as_object)

    def add_metric_state_to(self, total: MetricState) -> None:
        with np.load(self.path("records")) as arrays:
            for prefix in (key.removesuffix(":shape") for key in arrays if key.endswith(":shape")):
                map_name, statistic = prefix.split(":")
                if (map_name, statistic) not in total:
                    total[map_name, statistic] = np.zeros(arrays[f"{prefix}:shape"])
                total[map_name, statistic].reshape(-1)[arrays[f"{prefix}:places"]] += arrays[f"{prefix}:values"]
