"""Roboflow's PNG masks: NAME_mask.png beside each image, and _classes.csv in each split's folder."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mmseg_vbll.errors import DataError
from mmseg_vbll.io.annotations.class_files import read_class_file
from mmseg_vbll.io.annotations.export import AnnotationSet, split_of
from mmseg_vbll.io.annotations.names import name_key
from mmseg_vbll.io.listing import Pair, is_image, pair_files

CLASS_FILE, MASK_ENDING = "_classes.csv", "_mask.png"


def read(root: Path, files: Sequence[Path]) -> AnnotationSet | None:
    with_masks = {file.parent for file in files if file.name.lower().endswith(MASK_ENDING)}
    sources = [file for file in files if file.name == CLASS_FILE and file.parent in with_masks]
    if not sources:
        return None
    export = AnnotationSet("roboflow", root, {}, sources)
    for source in sources:
        for name, value in read_class_file(source).items():
            if not isinstance(value, int):
                raise DataError(f"{source} gives {name!r} no pixel value. Write each line as `2, weed`.")
            if name_key(other := export.values.setdefault(value, name) or "") != name_key(name):
                raise DataError(
                    f"{source} calls {value} {name!r}, but it is also {other!r}. Export all splits together."
                )
    export.values = {value: export.values[value] for value in sorted(export.values)}
    for folder in (source.parent for source in sources):
        pairing, inner = pair_files(folder, folder, "", MASK_ENDING), folder.relative_to(root)
        for pair in pairing.pairs:
            export.add(split_of(inner), replace(pair, name=(inner / pair.name).as_posix()))
        for mask in pairing.unused:
            stem = mask.name.removesuffix(MASK_ENDING)
            export.orphans.append(Pair((inner / stem).as_posix(), mask.with_name(f"{stem}.jpg"), (mask,)))
    bare = {file.parent for file in files if file.name == CLASS_FILE} - with_masks
    export.unlabelled = [file for file in files if file.parent in bare and is_image(file)]
    return export
