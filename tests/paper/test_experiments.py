import copy
import json
import math

import numpy as np
import pytest
import torch
from experiments.networks import BayesianRegressor, perceptron
from experiments.side_by_side import train_side_by_side
from experiments.tables import Split
from helpers import save_image
from torch import nn


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_networks_side_by_side_train_as_they_do_alone(compiled):
    networks = [
        BayesianRegressor(perceptron([2, 4], nn.LeakyReLU), 4, 8, "t-vbll", prior_scale=scale) for scale in (1, 50)
    ]
    alone, inputs, targets = copy.deepcopy(networks), torch.randn(2, 8, 2), torch.randn(2, 8, 1)
    settings = dict(epochs=5, batch_size=8, learning_rate=0.05, weight_decay=0.5, compiled=compiled)
    list(train_side_by_side(networks, inputs, targets, **settings))
    for network, together, *batch in zip(alone, networks, inputs, targets, strict=True):
        groups = [dict(params=network.hidden.parameters()), dict(params=network.last.parameters(), weight_decay=0)]
        optimizer = torch.optim.AdamW(groups, 0.05, weight_decay=0.5)
        for _ in range(5):
            optimizer.zero_grad()
            network(*batch).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.step()
        torch.testing.assert_close(together.state_dict(), network.state_dict(), rtol=1e-3, atol=1e-4)


def test_a_split_parts_the_rows_and_standardises_with_the_training_ones():
    split = Split.at_random(torch.arange(100.0)[:, None] * torch.tensor([1, 5]), seed=3)
    targets = [part[1][:, 0] for part in (split.train, split.val, split.test)]
    assert [len(part) for part in targets] == [72, 18, 10]
    assert (targets[0].mean(), targets[0].std()) == pytest.approx((0, 1), abs=1e-5)
    restored = torch.cat(targets) * split.spread[1] + split.centre[1]
    assert restored.round().sort().values.tolist() == list(range(0, 500, 5))


def write_line(path):
    """200 points of a line, with noise of standard deviation 30."""
    rng = np.random.default_rng(0)
    inputs = rng.uniform(0, 60, 200)
    np.savetxt(path, np.c_[inputs, 2 * inputs + 30 * rng.standard_normal(200)], delimiter=",", header="x,y")


@pytest.mark.slow
def test_uci_scores_are_in_the_targets_units(run_script, tmp_path):
    write_line(tmp_path / "yacht.csv")
    assert len(run_script("uci", tmp_path, "--seeds=2", "--tables=yacht", "--epochs=30", "--no-compile")) == 3
    seeds = json.loads((tmp_path / "uci_2x30/yacht_t-vbll.json").read_text())
    assert np.mean([seed["rmse"] for seed in seeds]) == pytest.approx(30, rel=0.25)
    assert np.mean([seed["nll"] for seed in seeds]) == pytest.approx(math.log(30) + 1.42, abs=0.3)


@pytest.mark.slow
def test_toys(run_script, tmp_path):
    write_line(tmp_path / "mcycle.csv")
    assert np.shape(run_script("toys", tmp_path, "--seeds=2", "--epochs=1", "--no-compile")) == (3, 6)
    assert (tmp_path / "toys.png").exists()


@pytest.mark.slow
def test_frozen_features(run_script, tmp_path):
    for index in range(60):
        colour = np.zeros((8, 8, 3), np.uint8)
        colour[..., index % 3] = 255 - index
        save_image(colour, tmp_path / "images" / ["red", "green", "blue"][index % 3] / f"{index}.png")
    arguments = [tmp_path / "images", "--backbone=resnet10t", "--no-pretrained", "--size=32", "--epochs=10"]
    rows = run_script("frozen_features", *arguments, "--seeds=2", "--held-out", "green")
    assert [row[1] for row in rows] == ["100.0 ± 0.0"] * 7
    with pytest.raises(SystemExit):
        run_script("frozen_features", *arguments, "--held-out", "pink")
