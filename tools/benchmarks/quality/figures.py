"""The benchmark's pictures."""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from mmengine import Config
from PIL import Image

from mmseg_vbll.inference.arrays import to_arrays
from mmseg_vbll.inference.loading import read_checkpoint
from mmseg_vbll.models.blocks import TensorBlock
from mmseg_vbll.runs.drawing import map_scales
from quality.networks import Network, load_image
from quality.street_scenes import StreetScenes


def draw_curves(scenes: StreetScenes, path: Path) -> None:
    """Calibration, and precision against recall on the unseen classes, for the first seed."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    calibration, unseen = figure.subplots(1, 2)
    for name, label, key, key_label in (
        ("softmax", "Softmax", "max_logit", "Max logit"),
        ("temperature", "Temperature scaling", None, None),
        ("mahalanobis", None, "novelty", "Mahalanobis distance"),
        ("ensemble", "Ensemble of 3", "total", "Ensemble entropy"),
        ("het-vbll", None, "epistemic", "Het-VBLL epistemic entropy"),
        ("het-vbll", "Het-VBLL", "novelty", "Het-VBLL novelty"),
    ):
        scores, colour = scenes.scores(name, 0), f"C{len(calibration.lines) + len(unseen.lines)}"
        if label:
            counts = np.array(scores["reliability"])
            pixels, right, confidence = counts[:, counts[0] > 1e-4 * counts[0].sum()]
            calibration.plot(confidence / pixels, (right - confidence) / pixels, "o-", color=colour, label=label)
        if key:
            unseen.plot(np.linspace(0.01, 1, 100), scores[f"{key}.precision"], color=colour, label=key_label)
    calibration.axhline(0, color="0.6", linestyle="--")
    calibration.set(title="Calibration", xlabel="Confidence", ylabel="Accuracy − confidence")
    unseen.set(title="Unseen classes", xlabel="Recall", ylabel="Precision", ylim=(0, None))
    for axes in (calibration, unseen):
        axes.legend(frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)


@torch.no_grad()
def draw_comparison(stock: Network, image: Path, path: Path) -> None:
    """The paper's figure 3: the softmax model above Het-VBLL, on one image."""
    with torch.enable_grad():
        bayesian = stock.fitted()
    cfg, models = Config.fromfile(stock.config), (stock.load(), bayesian.load())
    plain, ours = (model.predict(**load_image(model, cfg, image))[0] for model in models)
    palette = np.array(read_checkpoint(bayesian.checkpoint)["meta"]["dataset_meta"]["palette"], np.uint8)
    maps = to_arrays(TensorBlock.of_sample(ours), image)
    scales = map_scales(len(palette), dict(epistemic=float(np.quantile(maps["epistemic"], 0.999))))
    scales = {name: scale for name, scale in scales.items() if name in maps and scale.spec.in_panel}
    picture = np.asarray(Image.open(image).convert("RGB"))

    tall = 2.2 * picture.shape[0] / picture.shape[1]
    figure = Figure(figsize=(13.6, 2 * tall + 1.1), layout="constrained")
    above, below, bars = figure.subplots(3, 6, height_ratios=(tall, tall, 0.1))
    for row, title, sample in ((above, "Softmax", plain), (below, "Het-VBLL", ours)):
        row[0].imshow(picture)
        row[0].set_ylabel(title)
        row[1].imshow(palette[sample.pred_sem_seg.data[0]], interpolation="nearest")
        for tile in row:
            tile.set(xticks=[], yticks=[], frame_on=False)
    scales["total"].draw(torch.special.entr(plain.seg_logits.data.softmax(0)).sum(0).numpy(), above[2], None)
    for column, (name, scale) in enumerate(scales.items(), start=2):
        scale.draw(maps[name], below[column], bars[column])
    for tile, title in zip(
        above, ("Image", "Prediction", *(scale.spec.title for scale in scales.values())), strict=True
    ):
        tile.set_title(title, fontsize=10)
    for tile in above[3:]:
        tile.set_box_aspect(picture.shape[0] / picture.shape[1])
        tile.text(0.5, 0.5, "not available", ha="center", color="0.5", transform=tile.transAxes)
    for bar in bars[:2]:
        bar.set_axis_off()
    figure.savefig(path, dpi=110)
