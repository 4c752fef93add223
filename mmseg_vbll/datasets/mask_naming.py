"""How a config's datasets tell a mask from its image, by folder and by ending."""

from dataclasses import dataclass
from pathlib import Path

from mmengine import Config

from mmseg_vbll.datasets.settings import plain_datasets
from mmseg_vbll.io.annotations import is_export_mask
from mmseg_vbll.io.listing import without_extension


@dataclass(frozen=True)
class MaskNaming:
    """`folders` maps the name of an image folder to that of its sibling mask folder."""

    folders: dict[str, str]
    ending: str

    @classmethod
    def of(cls, cfg: Config) -> "MaskNaming":
        folders: dict[str, str] = {}
        ending = ""
        for split in ("train", "val", "test"):
            settings = (cfg.get(f"{split}_dataloader") or {}).get("dataset")
            for dataset in plain_datasets(settings) if settings else ():
                images, masks = (
                    Path(dataset.get("data_prefix", {}).get(k) or "") for k in ("img_path", "seg_map_path")
                )
                folders |= {
                    own: other for own, other in zip(images.parts, masks.parts, strict=False) if own != other
                }
                if images == masks and dataset.get("seg_map_suffix") != dataset.get("img_suffix"):
                    ending = without_extension(dataset.get("seg_map_suffix") or "")
        return cls(folders, ending)

    def is_mask(self, file: Path, root: Path) -> bool:
        """Whether a file that was found under `root` is a mask."""
        if is_export_mask(file, root) or (self.ending and without_extension(file.name).endswith(self.ending)):
            return True
        between = (folder for folder in file.parents if root in folder.parents)
        return any(
            folder.name == masks and (folder.parent / images).is_dir()
            for folder in between
            for images, masks in self.folders.items()
        )
