"""Read what earlier releases stored, so that the rest of the package knows only today's formats."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mmseg_vbll.decisions import background_of
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.decoding import decode, is_tiff
from mmseg_vbll.maps import MAPS
from mmseg_vbll.runs.block import MetricState
from mmseg_vbll.runs.image_files import ImageFiles, ImageRecord
from mmseg_vbll.runs.page import PAGE
from mmseg_vbll.runs.score_table import ScoreTable, ranked_rows
from mmseg_vbll.runs.spec import RunSpec

if TYPE_CHECKING:
    from mmseg_vbll.inference.model import LoadedModel


def upgrade_run(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of run.json with its `background`. Where that is not stored, the mask values tell."""
    labels = stored["masks"]["format"]["encoding"]["labels"] if stored.get("masks") else ()
    zero = next((label for value, label in labels if value == 0), None)
    return dict(background=background_of(stored["classes"], zero)) | dict(stored)


def scored_background(stored: Mapping[str, Any]) -> int | None:
    """The class that a run's expected Dice leaves out. A run that stores none went by the classes alone."""
    return stored.get("background", background_of(stored["classes"]))


def absolute_source(root: Path, source: Path) -> Path:
    """The hook stored paths relative to where training ran, which is usually above the run's `root`."""
    if source.is_absolute():
        return source
    return next(filter(Path.exists, (base / source for base in (Path(), *root.resolve().parents))), source)


def score_table(root: Path, stored: Mapping[str, Any]) -> ScoreTable:
    """The scores of a run that has no records.json, from each image's record.

    Only the page says which images the run ended with, and which are unfamiliar.
    """
    path = root / PAGE
    match = path.is_file() and re.search(r'(?:id="run">|const run = )({.*})', path.read_text("utf-8"))
    page = json.loads(match[1]) if match else dict(images=[])
    shown = {name: dict(zip(page["columns"], values, strict=True)) for name, _, values, _ in page["images"]}
    records = list(filter(None, (ImageFiles(root, name).read_record() for name in shown)))
    if len(records) != stored["images"]:
        raise DataError(f"{root} has lost some of its records. Run `mmseg-vbll predict` again to restore them.")
    rows = ranked_rows(records)
    for record, scores in rows:
        if (unfamiliar := shown[record.name].get("unfamiliar")) is not None:
            scores["unfamiliar"] = unfamiliar
    return ScoreTable.of(rows, stored["classes"])


def expected_dice(root: Path, table: ScoreTable, only_class: str | None) -> np.ndarray:
    """Each image's expected Dice, or that of `only_class` where the run took the wrong background of two."""
    values = table.numbers("expected_dice")
    if (np.isnan(values) & ~np.isnan(table.numbers("expected_error"))).any():
        raise DataError(
            f"{root} lacks the expected Dice of some images, as the first release's runs do. "
            "Run `mmseg-vbll predict` again with --overwrite."
        )
    return values if only_class is None else table.numbers(f"expected_dice_{only_class}")


def without_partial_maps(state: MetricState, records: Sequence[ImageRecord]) -> MetricState:
    """Drop the statistics of a map that an earlier release did not give, which would cover only some images."""
    scored = [record.scores for record in records if "mean_total" in record.scores]
    shared = [name for name in MAPS if all(f"mean_{name}" in scores for scores in scored)]
    return {key: values for key, values in state.items() if key[0] in ("", *shared)}


def was_misread(record: ImageRecord, image: Path, mask: Path | None) -> bool:
    """Whether the record is of version 1, and that version's outputs for these files may be wrong or missing."""
    files = [image, mask] if mask and mask.suffix.lower() in (".tif", ".tiff") else [image]
    return record.version == 1 and any(map(_is_unusual_tiff, files))


def _is_unusual_tiff(path: Path) -> bool:
    try:
        if not is_tiff(path):
            return False
        file = decode(path)
    except (OSError, MemoryError, DataError):
        return True
    with path.open("rb") as stream:
        big_endian = stream.read(2) == b"MM" and file.values.itemsize > 1
    has_holes = file.with_data() is not None
    return big_endian or has_holes or file.georeferenced or file.inverted or file.values.dtype == np.int8


def upgrade_audit(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of audit.json. Version 1 has no hash of the scores, and any picked image may have drafts."""
    draws = [dict(results=None) | draw for draw in stored["draws"]]
    picked = [*(name for draw in draws for name in draw["names"]), *stored["training"]]
    return dict(drafts={name: [] for name in picked}) | dict(stored, draws=draws)


def upgrade_rule(path: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The content of rule.json. Version 1 names no classes, and was also written for a faulty audit."""
    if stored.get("warnings"):
        raise DataError(
            f"{path} promises nothing, since its audit was faulty: {stored['warnings'][0]} "
            "Then run `mmseg-vbll decide` again."
        )
    return dict(background=None, scored=()) | dict(stored)


def background_of_rule(background: int | None, scored: Sequence[str], classes: Sequence[str]) -> int | None:
    """The class that a rule's Dice left out. One that names no `scored` classes went by the model's `classes`."""
    return background if scored else background_of(classes)


def _earlier_hash(model: "LoadedModel", names: Any, reading: Mapping[str, Any], maps: Any, run: Any) -> str:
    """Version 0.1.0 hashed a list of settings, which took in the classes' names and colours."""
    options, pipeline = model.options, model.pipeline
    settings = [model.cfg.model, pipeline.steps, options.native_size, model.image_format.value_range]
    settings += [
        options.bfloat16,
        names,
        *["whole_image"] * options.whole_image,
        *maps,
        *["unpadded"] * pipeline.pads,
    ]
    settings += [json.dumps(item) for item in sorted(reading.items()) if item[0] != "value_range"]
    # That version had no scale, so nothing that it stored may match.
    return "" if model.scaling.setting else model.hash_with_weights([settings, run])


def is_earlier_id(stored_id: str, model: "LoadedModel", run: Mapping[str, Any]) -> bool:
    """Whether version 0.1.0 gave this model that id. `run` is the run.json that came with it, or empty.

    Names, colours and picture bands may have changed since, so the run's and the checkpoint's are tried too.
    """
    current = {key: value for key, value in model.dataset_meta.items() if key != "background"}
    names = [
        current | {key: source[key] for key in ("classes", "palette") if source.get(key)}
        for source in (current, model.meta.get("dataset_meta") or {}, run)
    ]
    reading = model.options.reading()
    given = reading.pop("picture_bands", None), run.get("settings", {}).get("picture_bands"), None
    readings = [reading | dict(picture_bands=bands) if bands else reading for bands in given]
    distinct = {json.dumps(pair, default=str): pair for pair in itertools.product(names, readings)}
    return any(stored_id == _earlier_hash(model, *pair, maps=(), run=()) for pair in distinct.values())


def earlier_fingerprint(model: "LoadedModel", spec: RunSpec, outputs: Collection[str]) -> str:
    """What version 0.1.0 stored for this run, with the `outputs` that were asked for."""
    masks = None
    if spec.settings["labels"]:
        encoding = model.masks.encoding
        masks = (
            f"LoadMask(encoding=MaskEncoding(labels={encoding.labels}, by_colour={encoding.by_colour}, "
            f"ignore_index={encoding.ignore_index}, void_is_stated={encoding.void_is_stated}), "
            f"orientation={model.masks.orientation!r})"
        )
    run = ["0.1.0", sorted(outputs), spec.probs, masks, *(spec.label_values or ())]
    return _earlier_hash(model, model.dataset_meta, model.options.reading(), model.added_maps, run)
