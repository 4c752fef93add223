"""How the training data was read, kept in checkpoints, since a config can change after training."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmseg_vbll.datasets.checks import some_of
from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.files.images import ValueRange
from mmseg_vbll.files.masks import MaskEncoding, spelled

META_KEY = "vbll_data"


def reading_of(value_range: ValueRange, encoding: MaskEncoding | None = None) -> dict[str, Any]:
    labels = {spelled(value): label for value, label in encoding.labels.items()} if encoding else {}
    return dict(value_range=value_range and [float(value) for value in value_range], labels=labels)


def range_changes(meta: Mapping[str, Any], value_range: ValueRange) -> list[str]:
    """A warning, and no refusal: images from elsewhere may well need another range."""
    then, now = meta.get(META_KEY, {}).get("value_range"), reading_of(value_range)["value_range"]
    return (
        [f"The model was trained with value_range={then}, but the config has {now}."]
        if then not in (None, now)
        else []
    )


def label_changes(meta: Mapping[str, Any], encoding: MaskEncoding | None) -> list[str]:
    then, now = meta.get(META_KEY, {}).get("labels", {}), reading_of(None, encoding)["labels"]
    moved = [value for value, label in now.items() if then.get(value, label) != label]
    return [f"The mask values {some_of(moved)} mean other classes than they did in training."] if moved else []


def check_class_order(meta: Mapping[str, Any], classes: Sequence[str], checkpoint: object) -> None:
    """Renaming is harmless. The same name at another index is not."""
    trained = list((meta.get("dataset_meta") or {}).get("classes") or ())
    moved = [
        name for index, name in enumerate(classes) if name in trained and trained[index : index + 1] != [name]
    ]
    if moved:
        raise CheckpointError(
            f"{checkpoint} has the classes {some_of(trained)}, but the config has {some_of(moved)} at other "
            "places. Use the config that it was trained with."
        )
