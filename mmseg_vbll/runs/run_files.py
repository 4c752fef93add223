"""Track a run's files: run.json, each image's record, and whether a run can be continued."""

import dataclasses
import json
import os
import sys
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mmseg_vbll.decisions import background_of
from mmseg_vbll.errors import DataError
from mmseg_vbll.evaluation.tally import MetricState
from mmseg_vbll.io.atomic import atomic_write, write_text
from mmseg_vbll.io.listing import FOLDERS, FORMAT, read_run
from mmseg_vbll.runs.edits import Edits, checksum_of
from mmseg_vbll.runs.image_result import ImageRecord
from mmseg_vbll.runs.score_table import RECORDED_SCORES
from mmseg_vbll.runs.summaries import AREAS, DECISIONS, SCORES, Summaries
from mmseg_vbll.version import __version__

#: Version 2 adds GeoTIFFs and pixels with no data. A run with neither is still written as version 1.
FORMAT_VERSION = 2

#: The outputs that a user chooses from, with the suffixes of each image's files.
OUTPUTS = dict(labels=(".png",), maps=(".npz",), panels=(".png",), review=(".js", ".jpg"))
#: The suffix of a panel's tiles, which are kept until the run's colour scales are known.
TILES = ".tiles"
#: A georeferenced image has these outputs a second time, with this suffix.
GEOTIFF_OUTPUTS, GEOTIFF = ("labels", "maps"), ".tif"
_IMAGE_FILES = OUTPUTS | dict(panels=(".png", TILES), records=(".npz",))
_PLOTS = ("plots/reliability.png", "plots/risk_coverage.png")
_SUMMARIES = (SCORES, RECORDED_SCORES, DECISIONS, "index.html", "metrics.json", *_PLOTS)
# Most file systems take 255 bytes, and the longest suffix is .tiles.part.
LONGEST_NAME = 244
_ADVICE = "Choose another folder, or add --overwrite."


def stamp_of(path: str | Path) -> list[int]:
    """The file's size and modification time, or nothing if it is missing."""
    return [(stat := os.stat(path)).st_size, stat.st_mtime_ns] if os.path.exists(path) else []


def scored_background(run: Mapping[str, Any]) -> int | None:
    """The class that the run's expected Dice leaves out. Version 0.1.0 went by the classes' names and order."""
    return run.get("background", background_of(run["classes"]))


class RunFiles:
    """`about` goes into run.json. Runs with the same `fingerprint` in it give the same results."""

    def __init__(self, root: Path, about: Mapping[str, Any]) -> None:
        self.root = root
        self.run: dict[str, Any] = dict(format=FORMAT, format_version=1, package_version=__version__) | dict(about)
        self.edits = Edits(root)
        self.summaries = Summaries(root, self.edits, about.get("checksums", {}))

    def path(self, kind: str, name: str, suffix: str | None = None) -> Path:
        return self.root / kind / f"{name}{suffix or _IMAGE_FILES[kind][0]}"

    def _paths(self, name: str) -> Iterator[Path]:
        """The record comes first, so that an image never counts as done once its files begin to go."""
        for kind, suffixes in reversed(_IMAGE_FILES.items()):
            yield from (self.path(kind, name, suffix) for suffix in suffixes)

    def check_name_length(self, name: str, source: Path) -> None:
        if len(os.fsencode(name.rpartition("/")[2])) > LONGEST_NAME:
            raise DataError(f"{source} has too long a name for its outputs. Shorten it.")

    def check_no_collision(self, name: str, source: Path, folders: Collection[str]) -> None:
        """The labels of sub.jpg are sub.png, which may be one of the `folders` of other images' names."""
        for suffix in (suffix for suffixes in _IMAGE_FILES.values() for suffix in suffixes):
            if name + suffix in folders:
                raise DataError(f"The outputs of {source} collide with the folder {name}{suffix}. Rename one.")

    def remove(self, name: str) -> None:
        # An edited run.json must not reach outside the folder.
        if not Path(name).is_absolute() and ".." not in Path(name).parts:
            record, paths = self.read_record(name), list(self._paths(name))
            for path in self._edited_labels(name, record):
                self.edits.keep(path)
            # Beside other images' outputs, a GeoTIFF is the user's own. QGIS keeps statistics in the .aux.xml.
            for kind in GEOTIFF_OUTPUTS if record and record.georeferenced else ():
                paths += [self.path(kind, name, suffix) for suffix in (GEOTIFF, f"{GEOTIFF}.aux.xml")]
            for path in filter(os.path.isfile, paths):
                os.unlink(path)

    def labels_checksum(self, name: str, suffix: str | None = None) -> int | None:
        return checksum_of(self.path("labels", name, suffix))

    def _edited_labels(self, name: str, record: ImageRecord | None) -> list[Path]:
        """The label files that are not as they were written. With no record, any may have been edited."""
        written = {None: record and record.labels_checksum, GEOTIFF: record and record.geotiff_checksum}
        changed = (
            suffix for suffix in written if self.labels_checksum(name, suffix) not in (None, written[suffix])
        )
        return [self.path("labels", name, suffix) for suffix in changed]

    def check_unedited(self, name: str) -> None:
        """Refuse to overwrite predicted labels that someone has corrected in place."""
        record = self.read_record(name)
        for path in self._edited_labels(name, record) if record else ():
            raise DataError(f"{path} has been edited, and would now be written again. Move it away first.")

    def _check_can_continue(self, earlier: Mapping[str, Any], sources: Mapping[str, str]) -> None:
        if earlier.get("fingerprint") is None or earlier["fingerprint"] != self.run.get("fingerprint"):
            raise DataError(f"{self.root} holds an earlier run, of another model or other settings. {_ADVICE}")
        for name, source in earlier["sources"].items():
            record = self.read_record(name) if sources.get(name) != source else None
            if record is None:
                continue
            # An input may be deleted, or moved with its folder.
            moved = name in sources and record.stamp[:2] == stamp_of(sources[name])
            if not moved and (name in sources or os.path.exists(source)):
                raise DataError(f"{self.root} holds an earlier run of other inputs, such as {source}. {_ADVICE}")
        for path in (path for name in sources.keys() - earlier["sources"].keys() for path in self._paths(name)):
            if os.path.isfile(path):
                raise DataError(f"{path} exists and is not from the earlier run. {_ADVICE}")

    def claim(self, sources: Mapping[str, str], overwrite: bool) -> None:
        """Continue the same run, or with `overwrite` remove an earlier one. `sources` maps names to files."""
        taken = [name for name in (*FOLDERS, *_SUMMARIES, "run.json") if (self.root / name).exists()]
        earlier = read_run(self.root)
        if taken and not earlier:
            raise DataError(f"{self.root / taken[0]} exists and is not from mmseg-vbll. Choose another folder.")
        if earlier.get("format_version", 0) > FORMAT_VERSION:
            raise DataError(f"{self.root} holds a run of a newer mmseg-vbll. Upgrade, or choose another folder.")
        if earlier and not overwrite:
            self._check_can_continue(earlier, sources)
            self.run |= {
                key: earlier[key] for key in ("limits", "format_version", "no_data_label") if key in earlier
            }
            overwrite = scored_background(earlier) != scored_background(self.run)
        if earlier and overwrite:
            write_text(self.root / "run.json", json.dumps(earlier | dict(complete=False, fingerprint=None)))
        for name in earlier.get("sources", ()) if overwrite else ():
            self.remove(name)
        self.summaries.checksums = dict(earlier.get("checksums", {}))
        # First, so that `decide` never takes a run whose summaries have begun to go.
        sources = ({} if overwrite else earlier.get("sources", {})) | dict(sources)
        self.save(complete=False, sources=sources)
        self.summaries.remove_scores(earlier.get("classes", []))
        if AREAS in self.summaries.checksums:
            self.summaries.remove(AREAS)
            print(f"The decisions in {self.root} are cleared. Run `mmseg-vbll decide` again.", file=sys.stderr)
        self.save()
        for name in _SUMMARIES:
            (self.root / name).unlink(missing_ok=True)

    def save(self, folder: Path | None = None, **entries: Any) -> None:
        self.run |= entries | dict(checksums=self.summaries.checksums)
        write_text((folder or self.root) / "run.json", json.dumps(self.run, indent=2) + "\n")

    def write_record(self, record: ImageRecord, tally: MetricState) -> None:
        """Mark the image as done. The tally is stored sparsely, since it is nearly all zeros."""
        arrays: dict[str, Any] = dict(record=json.dumps(dataclasses.asdict(record)))
        for (owner, kind), values in tally.items():
            used = np.flatnonzero(values != 0).astype(np.int32)
            parts = dict(shape=np.array(values.shape, int), places=used, values=values.ravel()[used])
            arrays |= {f"{owner}:{kind}:{part}": array for part, array in parts.items()}
        with atomic_write(self.path("records", record.name)) as file:
            np.savez(file, **arrays)

    def read_record(self, name: str) -> ImageRecord | None:
        try:
            with np.load(self.path("records", name)) as arrays:
                return ImageRecord(**json.loads(arrays["record"].item()))
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None

    def add_tally(self, name: str, total: MetricState) -> None:
        with np.load(self.path("records", name)) as arrays:
            for prefix in (key.removesuffix(":shape") for key in arrays if key.endswith(":shape")):
                owner, kind = prefix.split(":")
                if (owner, kind) not in total:
                    total[owner, kind] = np.zeros(arrays[f"{prefix}:shape"])
                total[owner, kind].reshape(-1)[arrays[f"{prefix}:places"]] += arrays[f"{prefix}:values"]
