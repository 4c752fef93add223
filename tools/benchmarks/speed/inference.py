"""One 1024×2048 frame, from the preprocessed image to its labels and maps."""

import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.functional.numerics import fast_argmax
from mmseg_vbll.models.blocks import Coarse, Tensors, predict_blocks
from mmseg_vbll.models.windows import NetworkInput, WindowPlan
from speed.measuring import Row, gibibytes, in_new_process, in_turns
from speed.subjects import Subjects

_SIZE = (1024, 2048)


def frame_batch(subjects: Subjects, model: Any) -> dict[str, Any]:
    return model.data_preprocessor(subjects.batch(1, *_SIZE, model.num_classes))


@torch.no_grad()
def predict_one(model: Any, batch: dict[str, Any], **options: Any) -> Any:
    # Stock mmseg writes into the samples' metainfo.
    return model.predict(batch["inputs"], [copy.copy(batch["data_samples"][0])], **options)[0]


def _input_and_plan(batch: dict[str, Any]) -> tuple[NetworkInput, WindowPlan]:
    return NetworkInput.of_tensor(batch["inputs"]), WindowPlan.of_sample(batch["inputs"], batch["data_samples"][0])


class _MeanOnly:
    """Our path with the mean alone: the same backbone, decoder and tiles."""

    def __init__(self, model: Any) -> None:
        self._model, self.num_classes = model, model.num_classes

    def networks(self) -> Sequence[Any]:
        return [self._model]

    def coarse(self, windows: torch.Tensor, network: Any, plan: WindowPlan) -> Coarse:
        bands = network.decode_head.feature_bands(network.extract_feat(windows))
        return torch.cat([network.decode_head.cls_seg(band) for band in bands], dim=2), lambda tile: tile

    def pixels(self, outputs: Sequence[torch.Tensor]) -> Tensors:
        return dict(labels=fast_argmax(outputs[0]))


def labels_only(model: Any, batch: dict[str, Any]) -> torch.Tensor:
    (block,) = predict_blocks(_MeanOnly(model), *_input_and_plan(batch))
    return block.tensors["labels"][0]


@torch.no_grad()
def _backbone_only(model: Any, batch: dict[str, Any]) -> None:
    image, plan = _input_and_plan(batch)
    plan = plan.for_network(model)
    for top, left in itertools.product(plan.rows.starts, plan.columns.starts):
        model.extract_feat(plan.window(image, top, left))


def inference_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    ours, stock = subjects.model(19), subjects.model(19, bayesian=False)
    batch = frame_batch(subjects, ours)
    metric, scored = UncertaintyMetric(), [predict_one(ours, batch).to_dict()]
    metric.dataset_meta = dict(classes=list(map(str, range(19))))
    times = in_turns(
        dict(
            ours=lambda: predict_one(ours, batch, keep_logits=False),
            stock=lambda: predict_one(stock, batch),
            labels=lambda: labels_only(ours, batch),
            backbone=lambda: _backbone_only(ours, batch),
            test=lambda: predict_one(ours, batch),
            metric=lambda: metric.process({}, scored),
        ),
        rounds,
    )
    agreeing = (labels_only(ours, batch) == predict_one(stock, batch).pred_sem_seg.data[0]).float().mean()
    if agreeing < 0.99:
        raise RuntimeError(
            f"Only {agreeing:.1%} of our labels are the stock model's, so the times compare nothing."
        )
    yield "Labels and all maps", times["ours"], "our path, labels only", times["labels"], "s"
    yield (
        "Our backbone alone, which is the limit",
        times["backbone"],
        "stock mmseg, labels only",
        times["stock"],
        "s",
    )
    yield (
        "With the probabilities too, as in `test`",
        times["test"],
        "stock mmseg, labels only",
        times["stock"],
        "s",
    )
    yield "`UncertaintyMetric`", times["metric"], "that forward pass", times["test"], "s"


def option_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    models = {"": subjects.model(19)} | {
        name: subjects.model(19, **{name: True}) for name in ("bfloat16", "compiled")
    }
    batch = frame_batch(subjects, models[""])
    works = {
        name: functools.partial(predict_one, model, batch, keep_logits=False) for name, model in models.items()
    }
    times, usual = in_turns(works, rounds), works[""]()
    for name in ("bfloat16", "compiled"):
        sample = works[name]()
        labels = (sample.pred_sem_seg.data != usual.pred_sem_seg.data).float().mean()
        entropy = (sample.total_entropy.data - usual.total_entropy.data).abs().mean()
        change = f"changes {labels:.3%} of labels, and total entropy by {entropy:.1e} on average"
        yield f"`{name}`: {change}", times[name], "the default", times[""], "s"


def _peak(subjects: Subjects, classes: int, bayesian: bool) -> float:
    model = subjects.model(classes, bayesian)
    predict_one(model, frame_batch(subjects, model), **(dict(keep_logits=False) if bayesian else {}))
    return gibibytes(subjects.device != "cpu")


def frame_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    """The headline alone, and what the width costs."""
    ours, raw, stock = (
        subjects.model(19),
        subjects.model(19, raw_posterior=True),
        subjects.model(19, bayesian=False),
    )
    batch = frame_batch(subjects, ours)
    works = dict(
        ours=lambda: predict_one(ours, batch, keep_logits=False),
        raw=lambda: predict_one(raw, batch, keep_logits=False),
        stock=lambda: predict_one(stock, batch),
    )
    times = in_turns(works, rounds)
    yield "Labels and all maps", times["ours"], "stock mmseg, labels only", times["stock"], "s"
    yield "The same", times["ours"], "with no width", times["raw"], "s"


def many_classes_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    ours, stock = subjects.model(150), subjects.model(150, bayesian=False)
    batch = frame_batch(subjects, ours)
    works = dict(ours=lambda: predict_one(ours, batch, keep_logits=False), stock=lambda: predict_one(stock, batch))
    times = in_turns(works, min(rounds, 2))
    yield "150 classes", times["ours"], "stock mmseg, labels only", times["stock"], "s"


def many_classes_memory_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    ours_peak, stock_peak = (in_new_process(_peak, subjects, 150, bayesian) for bayesian in (True, False))
    yield "150 classes, peak memory", ours_peak, "stock mmseg, labels only", stock_peak, "GiB"
