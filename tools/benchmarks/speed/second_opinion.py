"""SegFormer-B0 with a second opinion, against an ensemble of three, on a frame of CamVid's size."""

from collections.abc import Iterator

import torch

from mmseg_vbll.fitting.held_out import HeldOutSample, calibrate_unknown
from mmseg_vbll.models import PatchDistanceScorer
from mmseg_vbll.models.backbones.dinov2 import DEFAULT_SOURCE
from mmseg_vbll.models.backbones.frozen import frozen_model_settings
from mmseg_vbll.models.scorers import PATCH_TERMS
from speed.inference import predict_one
from speed.measuring import Row, in_turns
from speed.subjects import Subjects

_SIZE, _CLASSES, _PIXELS = (360, 480), 11, 11_000


def second_opinion_rows(subjects: Subjects, rounds: int) -> Iterator[Row]:
    """The second network has random weights, with the variances and the number of stored patches of a fit."""
    second = dict(type="UncertaintyEncoderDecoder", **frozen_model_settings(DEFAULT_SOURCE, [_SIZE], _CLASSES))
    ours = subjects.model(_CLASSES, type="SecondOpinionEncoderDecoder", second_opinion=second)
    head, scorer = ours.second_opinion.decode_head, ours.second_opinion.scorers["PatchDistanceScorer"]
    assert isinstance(scorer, PatchDistanceScorer)
    with torch.device(subjects.device), torch.no_grad():
        head.posterior.noise.mean[:, -1] = -2.3
        scorer.fit(torch.randn(_PIXELS, head.in_channels[1]), torch.eye(_CLASSES).repeat(_PIXELS // _CLASSES, 1))
        logits = head.distribution(torch.rand(_PIXELS, head.channels, 1, 1)).map(lambda moment: moment[..., 0, 0])
        outputs = [(logits, {name: torch.randn(_PIXELS) for name in PATCH_TERMS})] * 2
        zeros = torch.zeros(_PIXELS, dtype=torch.long)
        calibrate_unknown(ours, HeldOutSample(outputs, zeros, torch.ones(_PIXELS), zeros, zeros.bool()))
    stock = subjects.model(_CLASSES, bayesian=False)
    batch = ours.data_preprocessor(subjects.batch(1, *_SIZE, _CLASSES))

    def ensemble() -> tuple[torch.Tensor, ...]:
        probs = torch.stack([predict_one(stock, batch).seg_logits.data.softmax(0) for _ in range(3)])
        mean = probs.mean(0)
        return mean.argmax(0), torch.special.entr(mean).sum(0), torch.special.entr(probs).sum(1).mean(0)

    times = in_turns(dict(ours=lambda: predict_one(ours, batch, keep_logits=False), ensemble=ensemble), 3 * rounds)
    yield "With a second opinion, 360×480", times["ours"], "an ensemble of 3 stock ones", times["ensemble"], "s"
