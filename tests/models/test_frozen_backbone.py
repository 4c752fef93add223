import json
import shutil

import numpy as np
import pytest
import torch
from scipy.fft import dctn, idctn
from scipy.ndimage import gaussian_filter

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.models import FrozenDinov2
from mmseg_vbll.models.backbones import dinov2, frozen
from mmseg_vbll.models.backbones.frozen import MEAN, STD, frozen_model_settings


def backbone(source, **settings):
    built = FrozenDinov2(dinov2.read_architecture(str(source)), source=str(source), **settings)
    built.init_weights()
    return built


@torch.no_grad()
def assert_same_tokens(source, reference, size):
    images = torch.randn(2, 3, *size)
    tokens = backbone(source)(images)[1]
    assert tokens.shape[2:] == (size[0] // 14, size[1] // 14)
    torch.testing.assert_close(tokens.flatten(2).mT, reference(images).last_hidden_state[:, 1:], atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [(56, 56), (42, 98)])
def test_the_tokens_are_those_of_transformers(tiny_dinov2, size):
    assert_same_tokens(tiny_dinov2.folder, tiny_dinov2.network, size)


@pytest.mark.slow
@torch.no_grad()
def test_so_are_those_of_the_published_weights_less_the_positions_high_frequencies():
    from transformers import AutoModel

    reference = AutoModel.from_pretrained(dinov2.DEFAULT_SOURCE).eval()
    positions = reference.embeddings.position_embeddings[0, 1:].view(37, 37, -1)
    spectrum = dctn(positions.numpy(), axes=(0, 1))
    spectrum[9:] = spectrum[:, 9:] = 0
    positions.copy_(torch.from_numpy(idctn(spectrum, axes=(0, 1))))
    assert_same_tokens(dinov2.DEFAULT_SOURCE, reference, (112, 154))


def test_a_lattice_in_the_published_positions_does_not_reach_the_tokens(tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    network = Dinov2Model(Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=518))
    places = (torch.arange(37) + 0.5) / 37
    waves = torch.stack([(2 * torch.pi * cycles * places).cos() for cycles in (1, 7)], dim=1)
    # Small beside the constant, so that the norms make no harmonics of them.
    row = waves @ torch.randn(2, 8) + 30 * torch.randn(8)
    network.embeddings.position_embeddings.data[0, 1:] = row.repeat(37, 1)
    network.save_pretrained(tmp_path)
    power = torch.fft.rfft(backbone(tmp_path)(torch.zeros(1, 3, 28, 672))[1]).abs().square().sum((0, 1, 2))
    assert power[7] < 0.02 * power[1]


@pytest.mark.parametrize("span", [7, 28])
def test_it_undoes_any_preprocessor(tiny_dinov2, span):
    rgb = 255 * torch.rand(1, 3, 45, 70)

    def normalised(images, mean, std):
        return (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)

    other = dict(input_mean=[10, 20, 30], input_std=[1, 2, 3], input_is_rgb=False)
    expected = backbone(tiny_dinov2.folder, pixels_per_patch=span)(normalised(rgb, MEAN, STD))
    found = backbone(tiny_dinov2.folder, pixels_per_patch=span, **other)(
        normalised(rgb.flip(1), [10, 20, 30], [1, 2, 3])
    )
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    assert [level.shape[2:] for level in found] == {7: [(45, 70), (6, 10)], 28: [(23, 35), (2, 3)]}[span]


def test_the_filters_are_gaussian_and_do_not_depend_on_direction():
    images = torch.randn(1, 3, 40, 48)
    expected = gaussian_filter(images.numpy(), (0, 0, 2, 2), mode="nearest", truncate=2.5)
    np.testing.assert_allclose(frozen._blur(images, 2), expected, atol=1e-5)
    turned = frozen.filter_bank(images.rot90(1, (2, 3)))
    assert turned.shape[1] == frozen.filter_channels() == 28
    torch.testing.assert_close(turned, frozen.filter_bank(images).rot90(1, (2, 3)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("size", "span"), [((64, 64), 7), ((360, 480), 14), ((4000, 6000), 28)])
def test_an_image_gets_about_900_patches_within_a_factor_of_two(tiny_dinov2, size, span):
    assert frozen_model_settings(str(tiny_dinov2.folder), [size], 3)["backbone"]["pixels_per_patch"] == span


def test_with_no_connection_it_names_the_files(monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(CheckpointError, match=r"no route.*config\.json and model\.safetensors into a folder"):
        dinov2.read_architecture(dinov2.DEFAULT_SOURCE)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", b"cut short", "is damaged"),
        ("config.json", b"{", "does not describe a supported network"),
        ("config.json", dict(model_type="vit"), "model_type='vit'"),
        ("config.json", dict(use_swiglu_ffn=True), "use_swiglu_ffn=True"),
        ("config.json", dict(num_hidden_layers=3), "do not fit its config.json"),
        ("config.json", dict(num_hidden_layers=1), "do not fit its config.json"),
    ],
)
def test_a_folder_that_it_would_misread_is_refused(tiny_dinov2, tmp_path, name, change, message):
    path = shutil.copytree(tiny_dinov2.folder, tmp_path / "copy") / name
    if change is None:
        path.unlink()
    else:
        path.write_bytes(
            change if isinstance(change, bytes) else json.dumps(json.loads(path.read_text()) | change).encode()
        )
    with pytest.raises(CheckpointError, match=message):
        backbone(path.parent)
