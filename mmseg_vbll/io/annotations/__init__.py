"""Read what labelling tools export. Each format has one reader, and all give an `AnnotationSet`."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations import coco, labelme, png, roboflow, voc, yolo
from mmseg_vbll.io.annotations.draft_list import FILE_NAME, DraftList
from mmseg_vbll.io.annotations.export import AnnotationSet
from mmseg_vbll.io.atomic import finish_replacing
from mmseg_vbll.io.listing import list_files

#: A reader gets a folder's absolute path and its files, and returns None if they are not of its format.
READERS: dict[str, Callable[[Path, Sequence[Path]], AnnotationSet | None]] = dict(
    png=png.read, voc=voc.read, roboflow=roboflow.read, coco=coco.read, labelme=labelme.read, yolo=yolo.read
)
TITLES = dict(
    png="drafts as PNG masks",
    voc="VOC's layout, as CVAT exports masks",
    roboflow="Roboflow's PNG masks",
    coco="COCO",
    labelme="labelme's JSON",
    yolo="YOLO segmentation",
)
_FILE_FORMATS = {".json": ("coco", "labelme"), ".yaml": ("yolo",), ".yml": ("yolo",)}


def find_export(
    path: Path, formats: Iterable[str] = tuple(READERS), images: Path | None = None
) -> AnnotationSet | None:
    """Read the export in a folder, or the one that a JSON or YAML file describes. None if there is none.

    `images` is a folder anywhere, with images that the export lacks.
    """
    root = path = Path(os.path.abspath(path))
    if ".mmseg-vbll.writing" in path.parts:
        raise DataError(f"{path} is half written, by a command that has not finished. Run that command again.")
    formats = list(formats)
    if path.is_file():
        formats = [name for name in formats if name in _FILE_FORMATS.get(path.suffix.lower(), ())]
        # COCO's images lie beside the folder of its annotations.
        root = path.parent.parent if path.parent.name == "annotations" else path.parent
    if not formats or not root.is_dir():
        return None
    finish_replacing(root)
    files = [file for file in list_files(root) if not file.name.startswith(".")]
    if path.is_file():
        files = [file for file in files if file == path or file.suffix.lower() not in _FILE_FORMATS]
    if drafts := DraftList.read(root):
        files = [file for file in files if file != root / FILE_NAME]
    # Drafts in a subfolder are a source of their own, unless there is no other.
    inner = {file.parent for file in files if file.name == FILE_NAME and DraftList.read(file.parent)}
    choices = [[file for file in files if inner.isdisjoint(file.parents)], files] if inner else [files]
    if not (export := next(filter(None, (READERS[name](root, own) for own in choices for name in formats)), None)):
        return None
    export.join_spellings(drafts.classes if drafts else ())
    if drafts:
        export.restore(drafts)
    if images:
        export.take_images(Path(os.path.abspath(images)))
    return export


def is_export_mask(file: Path, root: Path) -> bool:
    """Whether a picture that was found under `root` is one of an export's masks, and so no image to predict on."""
    if file.name.endswith(roboflow.MASK_ENDING) and file.with_name(roboflow.CLASS_FILE).is_file():
        return True
    return any(
        (folder.name.startswith("Segmentation") and (folder.parent / voc.IMAGES).is_dir())
        or (folder.name == png.MASKS and (folder.parent / FILE_NAME).is_file())
        for folder in file.parents
        if root in folder.parents
    )
