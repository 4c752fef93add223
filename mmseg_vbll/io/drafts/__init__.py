"""Write images with their predicted labels, for a labelling tool to open and correct."""

import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations.draft_list import DraftList
from mmseg_vbll.io.atomic import lock_folder, replace_together
from mmseg_vbll.io.drafts import coco, labelme, masks
from mmseg_vbll.io.drafts.images import Draft, ImageCopies
from mmseg_vbll.io.drafts.legend import Legend

__all__ = ["FORMATS", "Draft", "write_drafts"]

_WRITERS: dict[str, Callable[[Path, Iterable[Draft], Legend, ImageCopies], None]] = dict(
    png=masks.write_png, labelme=labelme.write, coco=coco.write, cvat=masks.write_cvat
)
FORMATS = tuple(_WRITERS)


def _check_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise DataError(f"{folder} is not an empty folder, and may hold corrected labels. Choose another.")


@contextmanager
def _appearing_whole(folder: Path) -> Iterator[Path]:
    """Yield a hidden folder, whose files become those of `folder` on success. The next call clears a leftover."""
    _check_empty(folder)
    if folder.is_dir():
        # It may be a mount point or a shell's working directory, so it is filled and not replaced.
        with lock_folder(folder):
            _check_empty(folder)
            with replace_together(folder) as hidden:
                yield hidden
        return
    beside = folder.with_name(f".{folder.name}.part")
    with lock_folder(beside):
        try:
            _check_empty(folder)
            shutil.rmtree(hidden := beside / ".mmseg-vbll.writing", ignore_errors=True)
            yield hidden
            hidden.rename(folder)
        finally:
            shutil.rmtree(beside, ignore_errors=True)


def write_drafts(
    format: str,
    folder: Path,
    drafts: Iterable[Draft],
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
    background: int | None = None,
) -> None:
    """Fill a new or empty folder, taking one draft at a time. The class `background` gets no shapes."""
    if format not in FORMATS:
        raise ConfigError(f"The format {format!r} is unknown. Choose from {', '.join(FORMATS)}.")
    legend, copies = Legend.of(classes, palette, background), ImageCopies()
    colours, reader = dict(zip(classes, legend.colours, strict=True)), "voc" if format == "cvat" else format
    try:
        with _appearing_whole(folder.resolve()) as hidden:
            _WRITERS[format](hidden, drafts, legend, copies)
            DraftList(reader, colours, copies.originals, background=legend.background).write(hidden)
    except OSError as error:
        raise DataError(f"{folder} could not be written ({error}). Correct that, or choose another.") from error
