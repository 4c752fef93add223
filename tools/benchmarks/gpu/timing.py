"""Prediction and a training step beside stock mmseg's, and where the device's time goes in ours."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType

from mmseg_vbll.models.kernel_check import verdicts
from speed.inference import predict_one
from speed.measuring import in_turns, seconds
from speed.subjects import Subjects
from speed.training import step_time, training_step

# Of stock's time, on a card.
_PREDICTION_TARGET, _STEP_TARGET = 0.5, 0.7
_SHOWN_KERNELS = 5


class _Sizes(NamedTuple):
    """A window's side, a small crop's side, the numbers of classes, and the timed rounds."""

    side: int
    crop: int
    classes: tuple[int, ...]
    rounds: int


# A rehearsal's posterior is untrained, so each of its pixels takes quadrature, which is slow.
_SIZES = dict(cuda=_Sizes(1024, 512, (19, 150), 7), cpu=_Sizes(40, 32, (19,), 1))


def _compared(ours: float, stock: float, target: float, device: str) -> str:
    verdict = "" if device == "cpu" else f" (aim: {target}, {'met' if ours <= target * stock else 'missed'})"
    return f"{1000 * ours:.1f} ms, against {1000 * stock:.1f} ms for stock mmseg: **{ours / stock:.2f}×**{verdict}"


def _profile(work: Callable[[], Any], device: str) -> str:
    """A device that is busy for much less than the whole time is waiting for the host."""
    with torch.profiler.profile() as profiler:
        seconds(work)
    # A rehearsal lists the CPU's operators in place of kernels.
    kind, field = (DeviceType.CPU, "cpu") if device == "cpu" else (DeviceType.CUDA, "device")
    events = [each for each in profiler.key_averages() if each.device_type == kind and not each.is_user_annotation]
    times = {each.key: getattr(each, f"self_{field}_time_total") / 1000 for each in events}
    longest = sorted(times, key=times.__getitem__, reverse=True)[:_SHOWN_KERNELS]
    return f"{sum(each.count for each in events)} kernels take {sum(times.values()):.1f} ms: " + ", ".join(
        f"`{name.removeprefix('void ')[:60]}` {times[name]:.1f}" for name in longest
    )


@torch.no_grad()
def _describe_posterior(model: Any, images: torch.Tensor) -> str:
    """The variances decide how many cells take quadrature, and so the time."""
    head = model.decode_head
    logits = head.distribution(head.features(model.extract_feat(images[..., :512, :512])))
    variances = logits.variance(logits.noise.mean()).flatten()
    median, high = variances.quantile(variances.new_tensor([0.5, 0.99])).tolist()
    width = "a width" if model.has_width else "no width"
    return f"{width}; the logits' variance has median {median:.2g} and 99th percentile {high:.2g}"


def _prediction_rows(subjects: Subjects, classes: int, side: int, rounds: int) -> Iterator[tuple[str, str]]:
    ours, stock = subjects.model(classes).eval(), subjects.model(classes, bayesian=False).eval()
    batch = ours.data_preprocessor(subjects.batch(1, side, 2 * side, classes))
    works = dict(ours=lambda: predict_one(ours, batch, keep_logits=False), stock=lambda: predict_one(stock, batch))
    labels = [work().pred_sem_seg.data for work in works.values()]
    times = in_turns(works, rounds)
    yield (
        f"Labels and maps, {side}×{2 * side}, {classes} classes",
        _compared(times["ours"], times["stock"], _PREDICTION_TARGET, subjects.device),
    )
    path = "the Triton kernels" if verdicts and all(verdicts.values()) else "torch alone, **without the kernels**"
    yield "Its labels", f"{(labels[0] == labels[1]).float().mean():.2%} are stock's, and came from {path}"
    if classes == 19:
        yield "Its posterior", _describe_posterior(ours, batch["inputs"])


def speed_rows(subjects: Subjects) -> Iterator[tuple[str, str]]:
    """Both sides have torch's default precision, with cuDNN choosing its algorithms as in mmseg's recipe."""
    side, small, class_counts, rounds = _SIZES[subjects.device]
    torch.backends.cudnn.benchmark = True
    for classes in class_counts:
        yield from _prediction_rows(subjects, classes, side, 2 * rounds - 1)
    steps = [(1, side, False), (2, small, False), (1, side, True)]
    # mmengine's mixed precision refuses a CPU.
    for count, crop, amp in steps[: 2 if subjects.device == "cpu" else None]:
        work, ours, _, stock, _ = step_time(subjects, rounds, count, crop, amp)
        assert stock is not None
        yield work, _compared(ours, stock, _STEP_TARGET, subjects.device)


def profile_rows(subjects: Subjects) -> Iterator[tuple[str, str]]:
    side, _, class_counts, _ = _SIZES[subjects.device]
    with training_step(subjects, True, 1, side) as step:
        # The first makes the optimiser's state, and lets cuDNN choose its algorithms.
        step()
        yield f"Training step, 1×{side}×{side}", _profile(step, subjects.device)
    for classes in class_counts:
        model = subjects.model(classes).eval()
        batch = model.data_preprocessor(subjects.batch(1, side, 2 * side, classes))
        predict = functools.partial(predict_one, model, batch, keep_logits=False)
        predict()
        yield f"Labels and maps, {classes} classes", _profile(predict, subjects.device)
