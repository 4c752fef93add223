"""Training and prediction in half precision, against float32 on the same weights and images."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from speed.inference import predict_one
from speed.measuring import in_turns
from speed.subjects import Subjects

# Well beyond what rounding does: a relative change in the loss, the gradients' cosine, and a share of the labels.
_LOSS_CHANGE, _LEAST_COSINE, _LABEL_CHANGE = 0.05, 0.9, 0.05


def _loss_and_gradient(model: Any, batch: dict[str, Any], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    # As GradScaler does, so that small gradients do not vanish in float16.
    scale = 2**10 if dtype == torch.float16 else 1
    with torch.autocast(batch["inputs"].device.type, dtype, enabled=dtype != torch.float32):
        loss, _ = model.parse_losses(model(**batch, mode="loss"))
    gradients = torch.autograd.grad(loss * scale, list(model.parameters()))
    return loss.detach(), torch.cat([gradient.flatten() for gradient in gradients]).double() / scale


def _training(subjects: Subjects, side: int) -> Iterator[tuple[str, str, bool]]:
    model = subjects.model(19).train()
    for module in model.modules():
        # Their random numbers may depend on the type.
        if isinstance(module, torch.nn.Dropout2d) or type(module).__name__ == "DropPath":
            module.eval()
    model.data_preprocessor.size = (side, side)
    batch = model.data_preprocessor(subjects.batch(2, side, side, 19), training=True)
    exact_loss, exact = _loss_and_gradient(model, batch, torch.float32)
    for name in ("float16", "bfloat16"):
        loss, gradient = _loss_and_gradient(model, batch, getattr(torch, name))
        change, cosine = float((loss / exact_loss - 1).abs()), float(torch.cosine_similarity(gradient, exact, 0))
        yield (
            f"Loss and gradient in {name}, 2×{side}×{side}",
            f"the loss differs from float32's by {change:.2%}, and the gradients' cosine is {cosine:.4f}",
            change < _LOSS_CHANGE and cosine > _LEAST_COSINE,
        )


def _prediction(subjects: Subjects, side: int, rounds: int) -> Iterator[tuple[str, str, bool]]:
    models = dict(exact=subjects.model(19).eval(), half=subjects.model(19, bfloat16=True).eval())
    batch = models["exact"].data_preprocessor(subjects.batch(1, side, 2 * side, 19))
    works = {
        name: functools.partial(predict_one, model, copy.deepcopy(batch), keep_logits=False)
        for name, model in models.items()
    }
    times, exact, half = in_turns(works, rounds), works["exact"](), works["half"]()
    labels = float((half.pred_sem_seg.data != exact.pred_sem_seg.data).float().mean())
    entropy = (half.total_entropy.data - exact.total_entropy.data).abs().mean()
    yield (
        f"Prediction in bfloat16, {side}×{2 * side}",
        f"{times['half'] / times['exact']:.2f}× float32's time; {labels:.2%} of labels differ, "
        f"and total entropy by {entropy:.1e} on average",
        labels < _LABEL_CHANGE and bool(entropy.isfinite()),
    )


def precision_rows(subjects: Subjects) -> Iterator[tuple[str, str]]:
    crop, side, rounds = (32, 32, 1) if subjects.device == "cpu" else (512, 1024, 5)
    wrong = []
    for part in (_training(subjects, crop), _prediction(subjects, side, rounds)):
        for work, result, is_close in part:
            wrong += [] if is_close else [work]
            yield work, result
    if wrong:
        raise RuntimeError(f"Too far from float32: {'; '.join(wrong)}.")
