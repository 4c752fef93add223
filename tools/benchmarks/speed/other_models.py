"""The other last layers and decode heads on one frame. These rows need trained networks, and so CamVid."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from speed.inference import frame_batch, predict_one
from speed.measuring import Row, in_turns
from speed.subjects import Subjects
from speed.trained import LAYERS

_TITLES = {"vbll": "VBLL", "t-vbll": "t-VBLL", "marginal": "Het-VBLL with the marginal bound"}


@torch.no_grad()
def _against_every_pixel(subjects: Subjects, model: Any) -> str:
    """On an image just large enough for the estimator to run on its feature map."""
    batch = model.data_preprocessor(subjects.batch(1, 256, 288, model.num_classes))
    ours = predict_one(model, batch)
    model.every_pixel = True
    exact = predict_one(model, batch)
    model.every_pixel = False
    labels = (ours.pred_sem_seg.data != exact.pred_sem_seg.data).float().mean()
    variation = (ours.seg_logits.data.exp() - exact.seg_logits.data.exp()).abs().sum(0).mean() / 2
    own, right = ours.epistemic_entropy.data, exact.epistemic_entropy.data
    epistemic = (own - right).abs().sum() / right.sum()
    return f"labels {labels:.3%}, total variation {variation:.1e}, epistemic {epistemic:.1%}"


def layer_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    if subjects.camvid is None:
        return
    models = {layer: subjects.trained_model("SegFormer-B0", layer) for layer in LAYERS}
    batch = frame_batch(subjects, models["het-vbll"])
    works = {
        name: functools.partial(predict_one, model, batch, keep_logits=False) for name, model in models.items()
    }
    times = in_turns(works, rounds)
    for name, model in models.items():
        work = f"{_TITLES.get(name, 'Het-VBLL')} (off `every_pixel` by: {_against_every_pixel(subjects, model)})"
        yield work, times[name], "Het-VBLL", times["het-vbll"], "s"


def head_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    for name in ("UPerNet", "DeepLabV3+") if subjects.camvid else ():
        ours, stock = (subjects.trained_model(name, layer) for layer in ("het-vbll", None))
        batch = frame_batch(subjects, ours)
        works = dict(
            ours=functools.partial(predict_one, ours, batch, keep_logits=False),
            stock=functools.partial(predict_one, stock, batch),
        )
        times = in_turns(works, rounds)
        yield (
            f"{name} on ResNet-18, labels and maps",
            times["ours"],
            "stock mmseg, labels only",
            times["stock"],
            "s",
        )
