import copy
import json
import math

import gymnasium
import numpy as np
import pytest
import torch
from botorch.acquisition import UpperConfidenceBound
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.test_functions import Ackley
from experiments.full_batch import FullBatchTrainer
from experiments.objectives import PROBLEMS, ackley, lander_action, pest_control
from experiments.optimisation import Run, maximise, optimise
from experiments.surrogates import BETA, Surrogates, paper_network, posterior_bound
from gymnasium.envs.box2d.lunar_lander import heuristic
from torch import nn

from mmseg_vbll.surrogate import VBLLSurrogate

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def _no_argument_checks(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)


def own_loss(network, inputs, targets):
    if hasattr(network.last, "regularization_weight"):
        network.last.regularization_weight = 1 / len(inputs)
        return network.last(network.hidden(inputs)).train_loss_fn(targets)
    return network(inputs, targets, torch.ones(len(inputs)))


def train_alone(network, data, epochs, patience):
    """Returns the weights with the least loss, and their epoch."""
    groups = [dict(params=network.hidden.parameters()), dict(params=network.last.parameters(), weight_decay=0)]
    optimizer, least, best = torch.optim.AdamW(groups, 0.01, weight_decay=0.5), math.inf, (None, 0)
    for epoch in range(1, epochs + 1):
        loss = own_loss(network, *data)
        if loss < least:
            least, best = loss, (copy.deepcopy(network.state_dict()), epoch)
        if epoch - best[1] >= patience:
            break
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
    return best


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("variant", "control", "compiled"),
    [
        ("vbll", False, False),
        ("het-vbll", False, False),
        ("vbll", True, False),
        ("t-vbll", True, False),
        pytest.param("t-vbll", False, True, marks=pytest.mark.slow),
    ],
)
def test_padded_networks_train_and_stop_as_they_do_alone(variant, control, compiled, device):
    data = [(torch.randn(count, size), torch.randn(count, 1)) for count, size in [(5, 2), (7, 3)]]
    networks = [paper_network(inputs.shape[1], variant, control) for inputs, _ in data]
    expected = [
        train_alone(copy.deepcopy(network), own, 12, 2) for network, own in zip(networks, data, strict=True)
    ]
    ends = FullBatchTrainer(9, 2, device, compiled).fit(networks, data, 12, 0.01, 0.5)
    assert ends == [epoch for _, epoch in expected]
    for network, (state, _) in zip(networks, expected, strict=True):
        torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=2e-3)


def test_surrogates_side_by_side_are_those_that_fit_gives(monkeypatch):
    monkeypatch.setattr(VBLLSurrogate.fit.__wrapped__, "__defaults__", (8, 3e-3))
    data, points = (torch.rand(6, 2), 5 * torch.randn(6, 1)), torch.rand(4, 1, 2)
    torch.manual_seed(1)
    (bound,) = Surrogates(FullBatchTrainer(9, None, "cpu", False))([data])
    torch.manual_seed(1)
    model = VBLLSurrogate(torch.tensor([[0.0, 0.0], [1.0, 1.0]]))
    model.fit(*data)
    torch.testing.assert_close(
        bound(points[:, 0]), UpperConfidenceBound(model, BETA)(points), rtol=1e-3, atol=1e-3
    )


def test_the_objectives_are_the_published_ones():
    point = np.random.default_rng(0).random(5)
    assert ackley(point) == pytest.approx(float(Ackley(5)(torch.from_numpy(15 * point - 5)[None])))
    # The best known plan, whose cost the paper rounds to 12. By hand, its pesticide costs 24·0.7·(1 − 0.3·24/25).
    assert 11.96 < pest_control(np.array([0.7] * 24 + [0.1])) < 12.1
    gains, lander = [0.5, 1, 0.4, 0.55, 0.5, 1, 0.5, 0.5, 0, 0.5, 0.05, 0.05], gymnasium.make("LunarLander-v3")
    states = np.random.default_rng(0).normal(0, 0.3, (300, 8))
    states[:, 6:] = states[:, 6:] > 0.3
    actions = [lander_action(gains, state.tolist()) for state in states]
    assert actions == [heuristic(lander, state) for state in states] and set(actions) == {0, 1, 2, 3}


def test_outliers_have_the_papers_rate_and_size():
    outliers = Run(PROBLEMS["lander"], 0.2, seed=0).outliers(50_000)
    assert (np.mean(outliers != 0), outliers[outliers != 0].std()) == pytest.approx((0.2, 5), rel=0.03)


def test_the_search_finds_a_bound_as_high_as_botorchs():
    run = Run(PROBLEMS["ackley"], 0, seed=0)
    seen = run.random_points(20)
    model = SingleTaskGP(seen, -torch.tensor([[ackley(point.numpy())] for point in seen]).double()).eval()
    box = torch.tensor([[0.0], [1.0]]).repeat(1, 5).double()
    _, best = optimize_acqf(UpperConfidenceBound(model, BETA), box, q=1, num_restarts=4, raw_samples=256)
    bound = posterior_bound(model)
    assert bound(maximise(bound, run, seen)[None]).item() > best - 0.01


def test_a_resumed_search_ends_as_an_unbroken_one_and_never_repeats_a_plan(tmp_path):
    def method(data):
        ((seen, values),) = data
        return [lambda points: -(points - seen[values.argmax()]).abs().sum(1)]

    runs = [Run(PROBLEMS["pest"], 0.2, seed=0)]
    optimise(method, runs, 1, tmp_path / "resumed.json")
    resumed, unbroken = (optimise(method, runs, 3, tmp_path / name) for name in ("resumed.json", "unbroken.json"))
    saved = json.loads((tmp_path / "resumed.json").read_text())
    assert saved == json.loads((tmp_path / "unbroken.json").read_text())
    assert np.array_equal(resumed, unbroken) and resumed[0, -1] == np.min(saved["values"]) - 12
    assert len(np.unique(saved["points"], axis=0)) == 13
    with pytest.raises(ValueError, match="other runs"):
        optimise(method, runs * 2, 3, tmp_path / "resumed.json")


@pytest.mark.slow
def test_the_scripts(run_script, tmp_path, monkeypatch):
    monkeypatch.setattr(VBLLSurrogate.fit.__wrapped__, "__defaults__", (2, 3e-3))
    quick = ["--seeds=1", "--steps=1", "--no-compile"]
    assert np.shape(run_script("ackley", *quick, "--epochs=2", table="bayesian_optimisation")) == (10, 3)
    starts = {str(json.loads(path.read_text())["values"][:10]) for path in tmp_path.glob("ackley_*/*.json")}
    assert len(starts) == 1 and (tmp_path / "bayesian_optimisation.png").exists()
    (searches,) = tmp_path.glob("ackley_*/gp.json")
    ours, theirs, difference = run_script(
        "vbll_control", searches, "--variants=vbll", "--epochs=2", "--no-compile"
    )
    errors = [float(row[1].split()[0].replace("−", "-")) for row in (ours, theirs, difference)]
    assert errors[0] > 0 and errors[2] == pytest.approx(errors[0] - errors[1], abs=0.015)
    monkeypatch.setattr("surrogate_defaults.FUNCTIONS", dict(Branin={}))
    rows = run_script("surrogate_defaults", *quick, "--variants=vbll")
    assert all(0 < float(cell) <= 1 for row in rows for cell in row[1:])
