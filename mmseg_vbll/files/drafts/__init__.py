"""Write images with their predicted labels, for a labelling tool to open and correct."""

import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.files.annotations.draft_list import DraftList
from mmseg_vbll.files.drafts import coco, labelme, masks
from mmseg_vbll.files.drafts.images import Draft, ImageCopies
from mmseg_vbll.files.drafts.legend import Legend

__all__ = ["FORMATS", "Draft", "write_drafts"]

_WRITERS: dict[str, Callable[[Path, Iterable[Draft], Legend, ImageCopies], None]] = dict(
    png=masks.write_png, labelme=labelme.write, coco=coco.write, cvat=masks.write_cvat
)
FORMATS = tuple(_WRITERS)


def write_drafts(
    format: str, folder: Path, drafts: Iterable[Draft], classes: Sequence[str], palette: Sequence[Sequence[int]]
) -> None:
    """Fill a new or empty folder, taking one draft at a time. After an error it is empty again."""
    if format not in FORMATS:
        raise ConfigError(f"The format {format!r} is unknown. Choose from {', '.join(FORMATS)}.")
    legend, copies = Legend.of(classes, palette), ImageCopies()
    if folder.is_file() or any(folder.glob("[!.]*")):
        raise DataError(f"{folder} is not an empty folder, and may hold corrected labels. Choose another.")
    try:
        _WRITERS[format](folder, drafts, legend, copies)
        reader = "voc" if format == "cvat" else format
        DraftList(reader, dict(zip(classes, legend.colours, strict=True)), copies.originals).write(folder)
    except BaseException:
        for path in list(folder.glob("[!.]*")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        raise
