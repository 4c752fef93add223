"""Choose a format's reader or writer. A new format is listed here."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mmseg_vbll.errors import ConfigError, DataError
from mmseg_vbll.io.annotations import answers, coco, labelme, mask_folders, yolo
from mmseg_vbll.io.annotations.annotation_set import AnnotationSet
from mmseg_vbll.io.annotations.drafts import DRAFTS_FILE, Draft, DraftList, ImageCopies, Legend
from mmseg_vbll.io.atomic import WRITING, atomic_folder, finish_replacing
from mmseg_vbll.io.listing import list_files

#: A reader gets a folder's absolute path and its files, and returns None if they are not of its format.
READERS: dict[str, Callable[[Path, Sequence[Path]], AnnotationSet | None]] = dict(
    answers=answers.read,
    png=mask_folders.read_png,
    voc=mask_folders.read_voc,
    roboflow=mask_folders.read_roboflow,
    coco=coco.read,
    labelme=labelme.read,
    yolo=yolo.read,
)
TITLES = dict(
    answers="answers from `teach`",
    png="drafts as PNG masks",
    voc="VOC's layout, as CVAT exports masks",
    roboflow="Roboflow's PNG masks",
    coco="COCO",
    labelme="labelme's JSON",
    yolo="YOLO segmentation",
)
_FORMATS_BY_SUFFIX = {".json": ("coco", "labelme"), ".yaml": ("yolo",), ".yml": ("yolo",)}
_WRITERS: dict[str, Callable[[Path, Iterable[Draft], Legend, ImageCopies], None]] = dict(
    png=mask_folders.write_png, labelme=labelme.write, coco=coco.write, cvat=mask_folders.write_cvat
)
DRAFT_FORMATS = tuple(_WRITERS)


def _read_first(root: Path, files: Sequence[Path], formats: Sequence[str]) -> AnnotationSet | None:
    """Try each format in turn. Drafts in a subfolder are a source of their own, unless there is no other."""
    draft_folders = {file.parent for file in files if file.name == DRAFTS_FILE and DraftList.read(file.parent)}
    outside = [file for file in files if draft_folders.isdisjoint(file.parents)]
    for candidates in (outside, files) if draft_folders else (files,):
        for name in formats:
            if annotations := READERS[name](root, candidates):
                return annotations
    return None


def find_annotations(
    path: Path, formats: Iterable[str] = tuple(READERS), images: Path | None = None
) -> AnnotationSet | None:
    """Read the annotations in a folder, or those that a JSON or YAML file describes. None if there are none.

    `images` is a folder anywhere, with images that the annotations lack.
    """
    root = path = Path(os.path.abspath(path))
    if WRITING in path.parts:
        raise DataError(f"{path} is half written, by a command that has not finished. Run that command again.")
    formats = list(formats)
    if path.is_file():
        formats = [name for name in formats if name in _FORMATS_BY_SUFFIX.get(path.suffix.lower(), ())]
        # COCO's images lie beside the folder of its annotations.
        root = path.parent.parent if path.parent.name == "annotations" else path.parent
    if not formats or not root.is_dir():
        return None
    finish_replacing(root)
    files = [file for file in list_files(root) if not file.name.startswith(".")]
    if path.is_file():
        files = [file for file in files if file == path or file.suffix.lower() not in _FORMATS_BY_SUFFIX]
    if drafts := DraftList.read(root):
        files = [file for file in files if file != root / DRAFTS_FILE]
    if not (annotations := _read_first(root, files, formats)):
        return None
    annotations.merge_spellings(drafts.classes if drafts else ())
    if drafts:
        annotations.apply_draft_list(drafts)
    if images:
        annotations.find_images_in(Path(os.path.abspath(images)))
    return annotations


def write_drafts(
    format: str,
    folder: Path,
    drafts: Iterable[Draft],
    classes: Sequence[str],
    palette: Sequence[Sequence[int]],
    background: int | None = None,
    objects: Sequence[str] = (),
) -> None:
    """Fill a new or empty folder, taking one draft at a time. The class `background` gets no shapes.

    `objects` are the classes whose objects the drafts number.
    """
    if format not in _WRITERS:
        raise ConfigError(f"The format {format!r} is unknown. Choose from {', '.join(_WRITERS)}.")
    legend, copies = Legend.of(classes, palette, background), ImageCopies()
    colours = dict(zip(classes, legend.colours, strict=True))
    reader = "voc" if format == "cvat" else format
    try:
        with atomic_folder(folder.resolve()) as hidden:
            _WRITERS[format](hidden, drafts, legend, copies)
            DraftList(reader, colours, copies.originals, legend.background, copies.drafted, objects).write(hidden)
    except OSError as error:
        raise DataError(f"{folder} could not be written ({error}). Correct that, or choose another.") from error
