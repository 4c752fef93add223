"""Datasets whose masks hold ids that are not yet class indices."""

from typing import Any, ClassVar

from mmseg.datasets import BaseSegDataset

from mmseg_vbll.errors import DataError


class RawIdDataset(BaseSegDataset):
    """Maps the ids in mask files to class indices as the masks load."""

    #: The id in the files of each class of `METAINFO`, and the ids that mean "no label".
    CLASS_IDS: ClassVar[tuple[int, ...]]
    VOID_IDS: ClassVar[tuple[int, ...]]

    def load_data_list(self) -> list[dict[str, Any]]:
        advice = "Put the data there, or set the dataset's `data_root`."
        try:
            samples: list[dict[str, Any]] = super().load_data_list()
        except FileNotFoundError as error:
            raise DataError(f"{self.data_prefix['img_path']} does not exist. {advice}") from error
        if not samples:
            raise DataError(f"{self.data_prefix['img_path']} holds no *{self.img_suffix} files. {advice}")

        # mmseg fills `label_map` when `metainfo` keeps only some classes; it applies after ours.
        subset = self.label_map or {}
        label_map = {raw: subset.get(index, index) for index, raw in enumerate(self.CLASS_IDS)}
        label_map |= dict.fromkeys(self.VOID_IDS, self.ignore_index)
        changes = {raw: index for raw, index in label_map.items() if raw != index}
        return [{**sample, "label_map": changes} for sample in samples]
