"""Apple's MPS has no float64, so none may be made on the model's device."""

import pytest
import torch
from helpers import VARIANTS, labelled_samples, tiny_model
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mmseg_vbll import apis
from mmseg_vbll.evaluation import UncertaintyMetric
from mmseg_vbll.fitting import last_layer
from mmseg_vbll.functional import AnalyticEstimator, MonteCarloEstimator

DEVICE = "cpu:1"


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "on_device")


class DeviceWithoutFloat64(TorchFunctionMode):
    """Simulates DEVICE by marking the storage of each tensor that is moved to it or computed from one that was."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves([args, kwargs])
        inputs = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        named = [
            str(leaf) for leaf in leaves if isinstance(leaf, str | torch.device) and str(leaf) in ("cpu", DEVICE)
        ]
        if func == torch.Tensor.device.__get__:
            return torch.device(DEVICE if is_on_device(args[0]) else "cpu")
        if func is torch.Tensor.cpu:
            named = ["cpu"]
        on_device = named == [DEVICE] if named else any(map(is_on_device, inputs))
        result = func(*args, **(kwargs or {}))
        if func in (torch.Tensor.cpu, torch.Tensor.to) and is_on_device(result) != on_device:
            result = result.clone()
        old = {tensor.untyped_storage() for tensor in inputs}
        for output in tree_leaves(result) if on_device else ():
            if isinstance(output, torch.Tensor) and output.untyped_storage() not in old:
                if output.dtype == torch.float64:
                    pytest.fail(f"{func.__name__} made a float64 tensor on the model's device")
                output.untyped_storage().on_device = True
        return result


def test_the_simulation_forbids_float64_on_the_device_alone():
    with DeviceWithoutFloat64():
        values = torch.nn.Linear(2, 2).to(DEVICE)(torch.ones(2))
        values.cpu().double() + torch.ones(2, dtype=torch.float64)
        for wrong in (
            lambda: values[:1].double(),
            lambda: values.sum(dtype=torch.float64),
            lambda: torch.zeros(1, dtype=torch.float64, device=values.device),
            lambda: values.cpu().to(values).double(),
        ):
            with pytest.raises(pytest.fail.Exception, match="float64"):
                wrong()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_training_step_novelty_and_both_estimators(variant):
    model = tiny_model(variant)
    # Wide enough for quadrature.
    model.decode_head.posterior.weights.covariance.log_std.data += 3
    with DeviceWithoutFloat64():
        head, images = model.to(DEVICE).decode_head, torch.randn(1, 3, 32, 32, device=DEVICE)
        model.loss(images, labelled_samples(torch.randint(11, (1, 32, 32), device=DEVICE)))
        head.fit_novelty(torch.rand(99, sum(head.novelty.widths), device=DEVICE), torch.ones(99, device=DEVICE))
        for estimator in (AnalyticEstimator(), MonteCarloEstimator(2, 2)):
            model.estimator = estimator
            (sample,) = model.predict(images)
            assert is_on_device(sample.epistemic_entropy.data) and is_on_device(sample.novelty.data)


def test_the_metric():
    metric = UncertaintyMetric(unknown_ids=[10])
    metric.dataset_meta = dict(classes=list("abcdefghijk"))
    with DeviceWithoutFloat64():
        samples = labelled_samples(torch.randint(11, (1, 32, 32), device=DEVICE))
        (sample,) = tiny_model().to(DEVICE).predict(torch.randn(1, 3, 32, 32, device=DEVICE), samples)
        metric.process({}, [sample.to_dict()])
        assert metric.evaluate(1)["NLL"] > 0


def test_fit_and_predict(trained_stock, data_root, tmp_path, monkeypatch):
    monkeypatch.setattr(last_layer, "_STEPS", 1)
    with DeviceWithoutFloat64():
        result = apis.fit(
            trained_stock.config, trained_stock.checkpoint, tmp_path, keep_labels=True, device=DEVICE
        )
        run = apis.predict(
            result.config,
            result.checkpoint,
            data_root / "test/0.png",
            tmp_path / "run",
            outputs=["maps"],
            device=DEVICE,
        )
    assert run.images == 1
