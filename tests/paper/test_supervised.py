import math
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from experiments.classification import scores
from experiments.networks import PlainClassifier
from experiments.regression import regression_scores
from experiments.training import train
from helpers import save_image
from sklearn.metrics import log_loss
from torch import nn
from torch.distributions import Normal, StudentT
from torchmetrics.functional.classification import multiclass_calibration_error


def test_classification_scores():
    log_probs, labels = (3 * torch.randn(500, 4)).log_softmax(1), torch.randint(4, (500,))
    accuracy, ece, nll, auroc = scores(log_probs, labels, torch.zeros(9, 4).log_softmax(1))
    assert accuracy == pytest.approx(100 * float((log_probs.argmax(1) == labels).float().mean()))
    assert ece == pytest.approx(float(multiclass_calibration_error(log_probs.exp(), labels, 4, 15)), abs=1e-5)
    assert (nll, auroc) == pytest.approx((log_loss(labels, log_probs.exp()), 1), abs=1e-3)


@pytest.mark.parametrize("family", [Normal, lambda mean, scale: StudentT(8.0, mean, scale)])
def test_scaling_repairs_a_predictive_that_is_too_narrow(family):
    mean, scale = torch.randn(40_000, 1), 0.5 + torch.rand(40_000, 1)
    truth, narrow = family(mean, scale), family(mean, scale / 3)
    result = regression_scores((narrow, truth.sample()), (narrow, truth.sample()), unit=2)
    assert result["scaled_nll"] == pytest.approx(float(truth.entropy().mean()) + math.log(2), abs=0.02)
    assert result["rmse"] == pytest.approx(2 * float(truth.variance.mean().sqrt()), rel=0.02)
    assert result["scaled_coverage"] == pytest.approx(0.95, abs=0.005) and result["coverage"] < 0.6


def test_training_resumes_exactly_and_leaves_frozen_layers_alone(tmp_path):
    inputs, labels = torch.randn(8, 3), torch.arange(8) % 2

    def trained(name, stop_after=math.inf, frozen_epochs=1):
        torch.manual_seed(0)
        network, calls = PlainClassifier(nn.BatchNorm1d(3), 3, 2), []

        def batch(rows):
            calls.append(rows)
            if len(calls) > stop_after:
                raise InterruptedError
            return inputs[rows] + torch.randn(4, 3), labels[rows]

        settings = dict(epochs=3, batch_size=4, weight_decay=0.1, frozen_epochs=frozen_epochs)
        train(network, batch, 8, checkpoint=tmp_path / name, **settings)
        return network

    with pytest.raises(InterruptedError):
        trained("resumed.pth", stop_after=5)
    resumed = trained("resumed.pth", stop_after=2)
    torch.testing.assert_close(resumed.state_dict(), trained("unbroken.pth").state_dict(), rtol=0, atol=0)
    assert resumed.hidden.bias.any()
    torch.testing.assert_close(
        trained("frozen.pth", frozen_epochs=3).hidden.state_dict(), nn.BatchNorm1d(3).state_dict()
    )


@pytest.mark.slow
def test_cifar10(run_script, tmp_path, monkeypatch):
    for part in ("train", "test"):
        for index in range(60):
            colour = np.zeros((8, 8, 3), np.uint8)
            colour[..., index % 3] = 255 - index
            save_image(colour, tmp_path / part / ["red", "green", "blue"][index % 3] / f"{index}.png")
    epochs = ["--seeds=1", "--epochs=25", "--frozen-epochs=20", "--tuned-epochs=8"]
    rows = run_script("cifar10", tmp_path, *epochs, "--held-out", "green")
    assert len(rows) == 12 and rows[0][1] == "100.0" and all(float(row[1]) > 60 for row in rows)
    with pytest.raises(SystemExit, match="--held-out must name"):
        run_script("cifar10", tmp_path, *epochs)

    monkeypatch.setattr("cifar10.run_seed", Mock(side_effect=InterruptedError))
    assert run_script("cifar10", tmp_path, *epochs, "--held-out", "green") == rows
    save_image(np.zeros((8, 8, 3), np.uint8), tmp_path / "train/red/0.png")
    with pytest.raises(InterruptedError):
        run_script("cifar10", tmp_path, *epochs, "--held-out", "green")


@pytest.mark.slow
def test_qm9(run_script, tmp_path):
    pytest.importorskip("schnetpack")
    from experiments.molecules import SummedPaiNN

    numbers, positions = torch.tensor([1, 6, 7, 8, 0])[torch.randint(5, (60, 6))], torch.randn(60, 6, 3)
    numbers[:, 0] = 6
    network, rotation = SummedPaiNN(8), torch.linalg.qr(torch.randn(3, 3)).Q
    alone = network((numbers[3:4, numbers[3] > 0], positions[3:4, numbers[3] > 0] @ rotation + 1))
    torch.testing.assert_close(network((numbers, positions))[3:4], alone, rtol=1e-4, atol=1e-4)
    # Each element has an energy of its own, and nothing else matters.
    np.savez(tmp_path / "qm9.npz", numbers=numbers, positions=positions, energies=-100.0 * numbers.sum(1).double())
    rows = run_script("qm9", "--seeds=1", "--width=8", "--epochs=2", "--no-compile")
    assert len(rows) == 5 and all(float(row[1]) < 500 for row in rows)
