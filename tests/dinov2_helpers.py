"""A tiny random DINOv2 in Hugging Face's format, and fits short enough for tests."""

from contextlib import contextmanager

import pytest
import torch
from helpers import perturb

from mmseg_vbll.fitting import decoders, frozen_network, last_layer, trained_network
from mmseg_vbll.models import scorers


def save_tiny_dinov2(folder):
    """Returns the network of `transformers`."""
    from transformers import Dinov2Config, Dinov2Model

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = Dinov2Config(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=56)
        network = perturb(Dinov2Model(config), 0.1).eval()
    network.save_pretrained(folder)
    return network


@contextmanager
def short_fits(decoder_steps=60):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoders, "_MAX_STEPS", decoder_steps)
        patch.setattr(frozen_network, "_FOLDS", 2)
        patch.setattr(frozen_network, "_FOLD_PIXELS", 2**10)
        patch.setattr(frozen_network, "_REGULARISATIONS", frozen_network._REGULARISATIONS[:2])
        patch.setattr(frozen_network, "_SCHEDULE", dict(steps=3, batch_size=256))
        patch.setattr(scorers, "_PROBE_STEPS", 10)
        patch.setattr(last_layer, "_STEPS", 3)
        patch.setattr(trained_network, "_VAL_VALUES", 2**15)
        yield
