"""Begin a run in a folder that may hold an earlier one, and find the images that are still to do."""

import itertools
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import write_text
from mmseg_vbll.io.geotiff import checksums
from mmseg_vbll.io.listing import FOLDERS, read_run
from mmseg_vbll.io.tables import format_table
from mmseg_vbll.log import logger
from mmseg_vbll.runs import migrations
from mmseg_vbll.runs.edits import checksum_of
from mmseg_vbll.runs.folder import AREAS, METRICS, RunFolder
from mmseg_vbll.runs.image_files import SUFFIXES, ImageFiles, ImageRecord
from mmseg_vbll.runs.names import keep_earlier_names
from mmseg_vbll.runs.object_tables import OBJECT_FILES
from mmseg_vbll.runs.page import DECISIONS, PAGE
from mmseg_vbll.runs.score_table import HELD_NOTES, RECORDED_SCORES, SCORES, read_notes
from mmseg_vbll.runs.spec import RUN_JSON

_SUMMARIES = (
    SCORES,
    RECORDED_SCORES,
    DECISIONS,
    PAGE,
    METRICS,
    "plots/reliability.png",
    "plots/risk_coverage.png",
)
# Most file systems take 255 bytes, and the longest suffix is .tiles.part.
_LONGEST_NAME = 244
_ADVICE = "Choose another folder, or add --overwrite."


def _size_and_time(path: str | Path) -> list[int]:
    """The file's size and modification time, or nothing if it is missing."""
    return [(stat := os.stat(path)).st_size, stat.st_mtime_ns] if os.path.exists(path) else []


def _check_can_continue(run: RunFolder, earlier: Mapping[str, Any], sources: Mapping[str, str]) -> None:
    if earlier.get("fingerprint") is None or earlier["fingerprint"] != run.spec.fingerprint:
        raise DataError(f"{run.root} holds an earlier run, of another model or other settings. {_ADVICE}")
    for name, source in earlier["sources"].items():
        if sources.get(name) == source or (record := run.files(name).read_record()) is None:
            continue
        # An input may be deleted, or moved with its folder.
        moved = name in sources and record.stamp[:2] == _size_and_time(sources[name])
        if not moved and (name in sources or os.path.exists(source)):
            raise DataError(f"{run.root} holds an earlier run of other inputs, such as {source}. {_ADVICE}")
    for name in sources.keys() - earlier["sources"].keys():
        if taken := next(filter(os.path.isfile, run.files(name).paths()), None):
            raise DataError(f"{taken} exists and is not from the earlier run. {_ADVICE}")


def _remove_summaries(run: RunFolder, earlier: Mapping[str, Any]) -> None:
    """The columns that a user has added to the table are held for the next one."""
    if (notes := read_notes(run.root, earlier.get("classes", []))) and notes.header[1:]:
        write_text(run.root / HELD_NOTES, format_table(notes.header, notes.rows))
    elif not run.checksums:
        # With no checksum to tell, a table without added columns counts as unedited.
        run.checksums[SCORES] = checksum_of(run.root / SCORES)
    run.remove_summary(SCORES)
    for name in run.checksums.keys() & OBJECT_FILES:
        run.remove_summary(name)
    if AREAS in run.checksums:
        run.remove_summary(AREAS)
        logger.info(f"The decisions in {run.root} are cleared. Run `mmseg-vbll decide` again.")
    run.save()
    for name in _SUMMARIES:
        (run.root / name).unlink(missing_ok=True)


def claim(run: RunFolder, names: Mapping[Path, str], overwrite: bool) -> dict[Path, str]:
    """Continue the same run, or with `overwrite` remove an earlier one. Refuses a folder of another program.

    Takes each input's `output_names`, and returns the names to use, which an earlier run may have fixed.
    """
    root, earlier = run.root, read_run(run.root)
    taken = [name for name in (*FOLDERS, *_SUMMARIES, "run.json") if (root / name).exists()]
    if taken and not earlier:
        raise DataError(f"{root / taken[0]} exists and is not from mmseg-vbll. Choose another folder.")
    if earlier.get("format_version", 0) > RUN_JSON.version:
        raise DataError(f"{root} holds a run of a newer mmseg-vbll. Upgrade, or choose another folder.")
    earlier_sources = earlier.get("sources", {})
    names = keep_earlier_names(names, {} if overwrite else earlier_sources)
    sources = {name: os.path.abspath(path) for path, name in names.items()}
    if earlier and not overwrite:
        _check_can_continue(run, earlier, sources)
        run.stored |= {
            key: earlier[key] for key in ("limits", "format_version", "no_data_label") if key in earlier
        }
        overwrite = migrations.scored_background(earlier) != run.spec.background
    if earlier and overwrite:
        # If this is interrupted, what is left of the earlier run must not be continued.
        write_text(root / "run.json", RUN_JSON.dumps(earlier | dict(complete=False, fingerprint=None)))
        for name in earlier_sources:
            run.files(name).remove(run.edits)
    run.checksums = dict(earlier.get("checksums", {}))
    # First, so that `decide` never takes a run whose summaries have begun to go.
    run.save(complete=False, sources=sources if overwrite else earlier_sources | sources)
    _remove_summaries(run, earlier)
    return names


@contextmanager
def skip_on_error(path: Path, failed: dict[str, str]) -> Iterator[None]:
    """Report an error that concerns only this image, note it in `failed`, and go on. A full disk ends the run."""
    try:
        yield
        return
    except DataError as error:
        cause = str(error)
    except (FileExistsError, IsADirectoryError, NotADirectoryError) as error:
        cause = f"The outputs of {path} collide with {error.filename2 or error.filename}. Rename one of them."
    failed[str(path)] = cause
    logger.warning(cause)


@dataclass(frozen=True)
class Selection:
    """What `select_pending` found.

    Attributes:
        done: the records of the images that an earlier run has finished.
        pending: the stamp of each image to predict, by its path. A stamp starts with the file's size.
        failed: why each of the others is left out, by its path.
    """

    done: list[ImageRecord] = field(default_factory=list)
    pending: dict[Path, list[int]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def _stamp(path: Path, mask: Path | None, label_checksums: Callable[[Path], list[int]] | None) -> list[int]:
    """Numbers that change with the image, its labels and its georeferencing."""
    for file in filter(None, (path, mask)):
        if not os.path.exists(file):
            raise DataError(f"{file} is missing, or is a broken link. Restore its target, or remove it.")
    try:
        return _size_and_time(path) + (label_checksums(path) if label_checksums else []) + checksums(path)
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read ({error.strerror}). Replace it or remove it.") from error


def _check_can_write(files: ImageFiles, record: ImageRecord | None, path: Path, folders: set[str]) -> None:
    # The labels of sub.jpg are sub.png, which may be one of the `folders` of other images' names.
    for suffix in itertools.chain(*SUFFIXES.values()):
        if files.name + suffix in folders:
            raise DataError(f"The outputs of {path} collide with the folder {files.name}{suffix}. Rename one.")
    if record and (edited := files.edited_labels(record)):
        raise DataError(f"{edited[0]} has been edited, and would now be written again. Move it away first.")


def select_pending(
    run: RunFolder,
    names: Mapping[Path, str],
    masks: Mapping[Path, Path] | None = None,
    label_checksums: Callable[[Path], list[int]] | None = None,
) -> Selection:
    """Sort a claimed run's inputs into done, pending and failed, and clear the pending ones' stale outputs.

    Args:
        run: the claimed folder.
        names: what `claim` returned.
        masks: the mask file of each image that has one.
        label_checksums: gives numbers that change with an image's labels.
    """
    # Other objects need no --overwrite, and only make each image pending.
    objects, selection = run.stored.get("objects"), Selection()
    of_objects = [zlib.crc32(json.dumps(objects).encode())] if objects else []
    folders = {parent.as_posix() for name in names.values() for parent in Path(name).parents}
    for path, name in names.items():
        with skip_on_error(path, selection.failed):
            if len(os.fsencode(name.rpartition("/")[2])) > _LONGEST_NAME:
                raise DataError(f"{path} has too long a name for its outputs. Shorten it.")
            files, mask = run.files(name), masks.get(path) if masks else None
            # Before anything is removed, so that an input on an unmounted disk keeps its outputs.
            stamp, record = _stamp(path, mask, label_checksums) + of_objects, files.read_record()
            is_current = record and record.stamp == stamp and files.has_outputs(run.spec.outputs, record)
            if record and is_current and not migrations.was_misread(record, path, mask):
                selection.done.append(replace(record, source=str(path)))
            else:
                _check_can_write(files, record, path, folders)
                files.remove(run.edits)
                selection.pending[path] = stamp
    return selection
