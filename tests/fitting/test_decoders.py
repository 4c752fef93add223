import pytest
import torch

from mmseg_vbll.fitting.decoders import ROUGH, THOROUGH, Regularisation, Training, decode, train_decoders
from mmseg_vbll.fitting.last_layer import mean_logits
from mmseg_vbll.fitting.sampling import PixelSample
from mmseg_vbll.models import VBLLDetailHead

_MILD = Regularisation(0.1, 0.01)


def probabilities(sample, *jobs, effort=ROUGH):
    """Each job's, at every row. Rough heads train on 16 of the 24 token axes."""
    trainings = [Training(VBLLDetailHead(in_channels=[2, 24], channels=8, num_classes=3), *job) for job in jobs]
    train_decoders(trainings, sample, 1, effort)
    with torch.no_grad():
        return [mean_logits(each.head, decode(each.head, sample.features)).softmax(1) for each in trainings]


def test_each_decoder_learns_from_its_own_rows_with_its_own_regularisation():
    causes, images = torch.randn(2000, 4), torch.arange(2).repeat_interleave(1000)
    # Far from standardised, so that the weights must be folded back correctly.
    features = 50 + 9 * torch.cat([causes[:, :2], causes[:, 2:] @ torch.randn(2, 24)], dim=1)
    rule = (causes[:, 0] + causes[:, 2] > 0).long()
    sample = PixelSample(features, rule ^ images, torch.ones(2000), images)
    first, second = torch.arange(2000).split(1000)
    results = probabilities(sample, (first, _MILD), (second, _MILD), (first, Regularisation(0.1, 50)))
    agreement = [float(each.gather(1, rule[:, None]).mean()) for each in results]
    assert agreement[0] > 0.9 and agreement[1] < 0.1 and agreement[2] < 0.6


def test_probabilities_follow_the_weights_and_not_the_counts_of_rows():
    labels = torch.arange(2).repeat(500)
    sample = PixelSample(torch.ones(1000, 26), labels, 1.8 - 1.6 * labels, labels)
    (result,) = probabilities(sample, (torch.arange(1000), _MILD))
    assert result[0].tolist() == pytest.approx([0.9, 0.1, 0], abs=0.02)


def test_only_a_thorough_decoder_sees_the_minor_axes():
    torch.manual_seed(0)
    major, minor = torch.randn(2, 2000, 12)
    # The label is in the least of the tokens' 24 axes.
    minor[:, 0] *= 0.3
    labels, rows = (minor[:, 0] > 0).long(), torch.arange(2000)
    features = torch.cat([major[:, :2], 2 * major + minor, 2 * major - minor], dim=1)
    sample = PixelSample(features, labels, torch.ones(2000), rows)
    rough, thorough = (probabilities(sample, (rows, _MILD), effort=effort)[0] for effort in (ROUGH, THOROUGH))
    assert (rough.argmax(1) == labels).float().mean() < 0.7 and (
        thorough.argmax(1) == labels
    ).float().mean() > 0.85
