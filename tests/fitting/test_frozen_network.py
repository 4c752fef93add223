import pytest
import torch

from mmseg_vbll.fitting import frozen_network
from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.models import VBLLDetailHead


def test_no_fold_is_scored_on_an_image_that_it_learned(monkeypatch):
    images, learned = torch.arange(5).repeat_interleave(10), {}

    def record(trainings, *_):
        learned.update({training.head: images[training.rows] for training in trainings})

    monkeypatch.setattr(frozen_network, "_FOLDS", 2)
    monkeypatch.setattr(frozen_network, "train_decoders", record)
    sample = PixelSample(torch.randn(50, 5), images, torch.ones(50), images)
    head = VBLLDetailHead(in_channels=[2, 3], channels=4, num_classes=5)
    _, folds = frozen_network._cross_validate(head, sample, 5)
    assert [fold.held_out.labels.unique().tolist() for fold in folds] == [[0, 1], [2, 3, 4]]
    assert [learned[fold.head].unique().tolist() for fold in folds] == [[2, 3, 4], [0, 1]]
    assert [fold.train.labels.unique().tolist() for fold in folds] == [[2, 3, 4], [0, 1]]


@pytest.mark.parametrize(("nlls", "expected"), [((1, 1.01, 1.04), 2), ((1, 1.04, 1.06), 1), ((1, 1.1, 1.2), 0)])
def test_a_tie_goes_to_the_stronger_regularisation(monkeypatch, nlls, expected):
    scores, images = iter(nlls), torch.arange(2).repeat_interleave(10)
    monkeypatch.setattr(frozen_network, "train_decoders", lambda *_: None)
    monkeypatch.setattr(frozen_network, "_calibrated_nll", lambda _: next(scores))
    sample = PixelSample(torch.randn(20, 5), images, torch.ones(20), images)
    head = VBLLDetailHead(in_channels=[2, 3], channels=4, num_classes=2)
    assert frozen_network._cross_validate(head, sample, 2)[0] == frozen_network._REGULARISATIONS[expected]
