import pytest
import torch
from helpers import perturb
from torch import nn

from mmseg_vbll.models.backbones import frozen
from mmseg_vbll.models.backbones.dinov2 import DEFAULT_SOURCE, Dinov2
from mmseg_vbll.models.backbones.int8 import has_int8, int8_linear

pytestmark = pytest.mark.skipif(not has_int8(torch.zeros(1)), reason="needs an x86 CPU")
_ARCHITECTURE = dict(width=32, depth=3, heads=2, hidden=64, patch=14, grid=4)


@torch.inference_mode()
def test_it_is_exact_on_integers_of_any_scale_and_the_largest_do_not_overflow():
    layer, rows = nn.Linear(70, 5), torch.randint(-127, 128, (2, 3, 70)).float()
    layer.weight.copy_(torch.randint(-63, 64, (5, 70)))
    layer.weight[0], layer.weight[:, 0], rows[0, 0], rows[..., 0], rows[1, 2] = 63, -63, 127, 127, 0
    rows *= torch.tensor([1, 2**-9, 2**9])[:, None]
    torch.testing.assert_close(int8_linear(layer, rows), layer(rows))


def test_the_tokens_stay_close_and_follow_new_weights():
    network, images = Dinov2(**_ARCHITECTURE, int8=True).requires_grad_(False), torch.randn(2, 3, 42, 56)
    for _ in range(2):
        exact = perturb(Dinov2(**_ARCHITECTURE), 0.1)
        network.load_state_dict(exact.state_dict())
        assert 1e-4 < (network(images) - exact(images)).std() < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(network(images), exact(images))


def test_only_the_weights_that_were_tried_get_it(monkeypatch):
    monkeypatch.setattr(frozen, "read_architecture", lambda _: _ARCHITECTURE)
    settings = (frozen.frozen_model_settings(source, [(64, 64)], 2) for source in (DEFAULT_SOURCE, "other/dinov2"))
    assert [each["backbone"].get("int8") for each in settings] == [True, None]
