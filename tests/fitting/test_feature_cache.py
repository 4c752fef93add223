import errno
import os
import shutil
import time
from types import SimpleNamespace

import pytest
import torch
from helpers import perturb

from mmseg_vbll.fitting import feature_cache
from mmseg_vbll.fitting.feature_cache import VARIABLE, cache_folder, cached_features
from mmseg_vbll.models import FrozenDinov2
from mmseg_vbll.models.backbones.int8 import has_int8

_ARCHITECTURE = dict(width=16, depth=2, heads=2, hidden=32, patch=14, grid=4)


@pytest.fixture
def backbone():
    """Its `calls` lists the runs of the transformer."""
    backbone = perturb(FrozenDinov2(_ARCHITECTURE), 0.1)
    backbone.calls = []
    backbone.network.register_forward_hook(lambda *_: backbone.calls.append(1))
    return backbone


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    return tmp_path / "features"


def image(seed=0):
    return torch.randn(1, 3, 28, 42, generator=torch.Generator().manual_seed(seed))


def tokens(backbone, *seeds):
    with cached_features():
        return backbone(torch.cat([image(seed) for seed in seeds or [0]]))[1]


def test_an_image_is_computed_once_and_gives_the_same_tokens_with_or_without_its_file(
    backbone, folder, monkeypatch
):
    first = tokens(backbone, 0, 1)
    assert torch.equal(tokens(backbone, 1, 0), first.flip(0)) and len(backbone.calls) == 2
    assert folder.stat().st_mode & 0o077 == 0
    torch.testing.assert_close(first[:1], backbone(image())[1], rtol=1e-3, atol=1e-4)
    # That call was outside the cache, as those of `predict` are.
    assert len(backbone.calls) == 3
    monkeypatch.setenv(VARIABLE, "off")
    assert torch.equal(tokens(backbone, 0, 1, 2)[:2], first) and len(list(folder.iterdir())) == 2


def test_other_weights_heads_or_precision_get_their_own_tokens(backbone, folder):
    seen = [tokens(backbone)]
    with torch.autocast("cpu", torch.bfloat16):
        seen.append(tokens(backbone))
    backbone.network.blocks[0].heads = 4
    seen.append(tokens(backbone))
    backbone.network.blocks[0].fc1.bias.add_(1)
    seen.append(tokens(backbone))
    backbone.network.int8 = True
    seen.append(tokens(backbone))
    assert len(torch.stack(seen).unique(dim=0)) == len(list(folder.iterdir())) == 4 + has_int8(image())


def test_another_kind_of_cpu_gets_its_own_tokens(backbone, folder, monkeypatch):
    for kind in ("AVX2", "AVX512", "AVX2"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda kind=kind: kind)
        tokens(backbone)
    assert len(backbone.calls) == 2


def test_an_image_is_computed_in_one_layout_however_it_lies_in_memory(backbone, folder):
    strides = []
    backbone.network.register_forward_pre_hook(lambda _, inputs: strides.append(inputs[0].stride()[1:]))
    with cached_features():
        backbone(image().contiguous(memory_format=torch.channels_last))
    assert strides == [image().stride()[1:]]


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda old: old[:-2], lambda old: old[:40] + bytes([old[40] ^ 1]) + old[41:]]
)
def test_a_damaged_file_is_replaced(backbone, folder, damage):
    expected, (path,) = tokens(backbone), folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert torch.equal(tokens(backbone), expected) and torch.equal(tokens(backbone), expected)
    assert len(backbone.calls) == 2


def test_the_oldest_files_and_those_of_a_killed_run_go_and_no_others(backbone, folder, monkeypatch):
    tokens(backbone, 0, 1)
    for path in folder.iterdir():
        os.utime(path, (time.time() - 100,) * 2)
    monkeypatch.setattr(feature_cache, "_MOST_BYTES", 2 * path.stat().st_size + 10)
    for name in ("a.tokens", "b.tokens.1234.mmseg-vbll.part", "notes.txt"):
        (folder / name).touch()
        os.utime(folder / name, (0, 0))
    tokens(backbone, 0, 2, 0, 2)
    assert len(backbone.calls) == 3
    assert sorted(path.suffix for path in folder.iterdir()) == [".tokens", ".tokens", ".txt"]


@pytest.mark.parametrize("fault", ["full", "nearly full", "a file"])
def test_a_folder_that_cannot_be_written_costs_one_warning(backbone, folder, monkeypatch, fault):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    warnings = []
    monkeypatch.setattr(feature_cache.logger, "warning", warnings.append)
    if fault == "full":
        monkeypatch.setattr(os, "fsync", no_space)
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    else:
        folder.touch()
    assert tokens(backbone, 0, 1).shape == (2, 16, 2, 3)
    assert len(warnings) == 1 and str(folder) in warnings[0] and not list(folder.glob("*"))


def test_an_enclosing_folder_is_kept_and_tests_use_no_real_one(backbone, tmp_path, tmp_path_factory):
    with cached_features(tmp_path):
        tokens(backbone)
    assert len(list(tmp_path.iterdir())) == 1
    assert cache_folder().is_relative_to(tmp_path_factory.getbasetemp())
