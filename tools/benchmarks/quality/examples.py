"""The README's picture: what models from 20 images give, on data whose terms allow showing it."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mmseg_vbll.apis import Inferencer
from mmseg_vbll.runs.drawing import map_scales, with_errors
from quality.scoring import folder_files

# Each row's data set and split. It shows that split's first image.
_ROWS = {"Vessels": ("retina", "test"), "Nuclei": ("nuclei", "test"), "An unseen stain": ("nuclei", "histology")}
_MAPS = ("aleatoric", "epistemic", "unknown")


def draw_examples(work: Path, path: Path) -> None:
    rows = []
    for name, split in _ROWS.values():
        image, mask = folder_files(work / name / "data" / split)[0]
        folder = work / name / "few_20/frozen"
        arrays = Inferencer(folder / "config.py", folder / "model.pth")(image)
        arrays |= dict(image=np.asarray(Image.open(image)), truth=np.asarray(Image.open(mask)))
        side = min(arrays["labels"].shape)
        rows.append({key: np.ascontiguousarray(values[:side, :side]) for key, values in arrays.items()})
    scales = map_scales(2, dict(epistemic=max(float(np.quantile(row["epistemic"], 0.99)) for row in rows)))

    figure = Figure(figsize=(12, 6.7), layout="constrained")
    *grid, bars = figure.subplots(len(rows) + 1, 3 + len(_MAPS), height_ratios=[*[1] * len(rows), 0.05])
    for tiles, title, row in zip(grid, _ROWS, rows, strict=True):
        tiles[0].imshow(row["image"])
        tiles[0].set_ylabel(title)
        tiles[1].imshow(row["labels"], cmap="gray", vmin=0, vmax=1)
        tiles[2].imshow(with_errors(row["image"], row["labels"], row["truth"], 2))
        for tile, bar, name in zip(tiles[3:], bars[3:], _MAPS, strict=True):
            scales[name].draw(row[name], tile, bar if row is rows[-1] else None)
        for tile in tiles:
            tile.set(xticks=[], yticks=[], frame_on=False)
    titles = ("Image", "Prediction", "Errors", *(scales[name].spec.title for name in _MAPS))
    for tile, title in zip(grid[0], titles, strict=True):
        tile.set_title(title, fontsize=11)
    for bar in bars[:3]:
        bar.set_axis_off()
    figure.savefig(path, dpi=110, pil_kwargs=dict(quality=88))
