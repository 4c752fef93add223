"""Training under mixed precision and TF32, and the log and the checks that do not wait for the device."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import NO_VAL, VARIANTS, perturb, tiny_config
from mmengine.hooks import EMAHook, Hook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import Runner
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from mmseg_vbll.engine import divergence, vbll_hook
from mmseg_vbll.errors import TrainingError
from mmseg_vbll.fitting.sampling import nearest_rows
from mmseg_vbll.layers import VBLLClassifier

WRAPPERS = ["CPUAmpOptimWrapper", pytest.param("AmpOptimWrapper", marks=pytest.mark.cuda)]


@OPTIM_WRAPPERS.register_module(force=True)
class CPUAmpOptimWrapper(AmpOptimWrapper):
    """mmengine's steps with a real GradScaler. Only its constructor and its autocast refuse a CPU."""

    def __init__(self, loss_scale, **kwargs):
        OptimWrapper.__init__(self, **kwargs)
        self._scale_update_param = loss_scale if isinstance(loss_scale, float) else None
        self.loss_scaler = torch.amp.GradScaler("cpu", **{} if self._scale_update_param else loss_scale)

    @contextmanager
    def optim_context(self, model):
        with torch.autocast("cpu", torch.bfloat16):
            yield


class Overflow(Hook):
    """Makes the backbone's first activations infinite in these steps, counted from 1."""

    def __init__(self, steps):
        self.steps = steps

    def before_train(self, runner):
        def overflow(module, inputs, output):
            return output * torch.inf if module.training and runner.iter + 1 in self.steps else None

        runner.model.backbone.layers[0][0].projection.register_forward_hook(overflow)


def runner_with(overflows, data_root, work_dir, wrapper=None, loss_scale=None, **options):
    if wrapper:
        options |= {"optim_wrapper.type": wrapper, "optim_wrapper.loss_scale": loss_scale or dict(init_scale=64.0)}
    runner = Runner.from_cfg(tiny_config(data_root, work_dir, **NO_VAL | options))
    runner.register_hook(Overflow(overflows))
    return runner


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_skipped_step_neither_stops_training_nor_spoils_the_statistics(wrapper, data_root, tmp_path, capsys):
    averaging = [dict(type="EMAHook", update_buffers=True)]
    runner = runner_with({2, 4}, data_root, tmp_path, wrapper, custom_hooks=averaging)
    runner.train()
    assert capsys.readouterr().out.count("Mixed precision skipped step") == 2
    saved = torch.load(tmp_path / "iter_4.pth", weights_only=True)
    assert {int(state["step"]) for state in saved["optimizer"]["state"].values()} == {2}
    for weights in (saved["state_dict"], saved["ema_state_dict"]):
        assert [name for name, values in weights.items() if not values.isfinite().all()] == []
    assert runner.model.decode_head.fusion_conv.bn.running_mean.any()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(
    ("overflows", "loss_scale", "message"),
    [
        ({1, 3, 4, 5}, 64.0, "step 5, where .* is nan, after 3 such steps in a row"),
        ({1, 3, 5}, dict(init_scale=4.0), "step 6: .* the loss scale fell to 0.5"),
    ],
)
def test_overflows_that_go_on_stop_training(
    overflows, loss_scale, message, wrapper, data_root, tmp_path, monkeypatch
):
    monkeypatch.setattr(divergence, "_MAX_SKIPPED", 3)
    monkeypatch.setattr(divergence, "_INTERVAL", 3)
    options = {"train_cfg.max_iters": 99, "default_hooks.checkpoint": None}
    runner = runner_with(overflows, data_root, tmp_path, wrapper, loss_scale, **options)
    with pytest.raises(TrainingError, match=message):
        runner.train()
    assert runner.iter + 1 == 6


def test_an_averaged_copy_may_be_on_another_device():
    model, averaging = torch.nn.BatchNorm2d(2), EMAHook()
    averaging.ema_model = torch.nn.Sequential(torch.nn.BatchNorm2d(2, device="meta"))
    wrapper = SimpleNamespace(loss_scaler=torch.amp.GradScaler("cpu"))
    runner = SimpleNamespace(
        model=torch.nn.Sequential(model), hooks=[averaging], optim_wrapper=wrapper, iter=0, max_iters=9
    )
    guard = divergence.DivergenceGuard(runner)
    model.running_var[:] = torch.tensor([torch.nan, 3])
    guard.step({})
    assert model.running_var.tolist() == [1, 3]


def test_in_float32_the_first_overflow_is_named_before_even_a_stock_hook_deletes_a_checkpoint(data_root, tmp_path):
    hook = dict(type="CheckpointHook", max_keep_ckpts=1, save_optimizer=False)
    runner = runner_with({3}, data_root, tmp_path, **{"train_cfg.max_iters": 99, "default_hooks.checkpoint": hook})
    with pytest.raises(TrainingError, match="stopped at step 3, where"):
        runner.train()
    assert [path.name for path in tmp_path.glob("*.pth")] == ["iter_2.pth"]


def test_the_deferred_log_is_mmengines_own(data_root, tmp_path, monkeypatch):
    def histories(name):
        options = {"default_hooks.logger.interval": 3, "default_hooks.checkpoint.interval": 4}
        runner_with((), data_root, tmp_path / name, **options).train()
        scalars = torch.load(tmp_path / name / "iter_4.pth", weights_only=True)["message_hub"]["log_scalars"]
        return {key: history.data[0].tolist() for key, history in scalars.items() if "time" not in key}

    deferred = histories("deferred")
    monkeypatch.setattr(vbll_hook, "defer_logging", lambda runner: None)
    assert deferred == histories("stock") and len(deferred["train/grad_norm"]) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_features_are_sampled_at_the_pixels_of_their_labels(dtype):
    columns = torch.arange(1024.0).remainder(7).expand(1, 1, 2, -1)
    grid = 2 * torch.rand(1, 1, 500, 2) - 1
    features, labels = nearest_rows([columns.to(dtype), columns], grid, False).T
    assert torch.equal(features, labels)


@pytest.mark.parametrize("covariance", ["diagonal", "lowrank", "dense"])
def test_on_a_gpu_the_variances_come_from_float32_products_and_no_convolution(covariance):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            calls.append((function.overloadpacket.__name__, getattr(args[0], "dtype", None)))
            return function(*args, **(kwargs or {}))

    posterior = VBLLClassifier(8, 3, covariance=covariance).posterior
    with FakeTensorMode(), torch.no_grad():
        weights = {name: torch.empty(value.shape, device="cuda") for name, value in posterior.named_parameters()}
        inputs = tuple(torch.empty(2, width, 4, 5, dtype=torch.float16, device="cuda") for width in (8, 3))
        # torch.autocast would switch itself off without a driver.
        torch.set_autocast_enabled("cuda", True)
        try:
            with Record():
                logits = torch.func.functional_call(posterior, weights, inputs)
        finally:
            torch.set_autocast_enabled("cuda", False)
    assert {dtype for name, dtype in calls if name.endswith("mm")} == {torch.float32}
    assert "convolution" not in dict(calls) and logits.weight_variance.shape == (2, 3, 4, 5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_matrix_products_keep_five_digits_of_the_variances(variant, device):
    layer, features = perturb(VBLLClassifier(256, 19, variant), 0.1), torch.rand(2, 256, 16, 16)
    expected = layer.double()(features.double()).moments()[1:]
    # A CPU takes the GPU's path for a sequence of pixels.
    found = layer.float().to(device)(features.flatten(2) if device == "cpu" else features.cuda()).moments()[1:]
    for values, exact in zip(found, expected, strict=True):
        torch.testing.assert_close(values.cpu().double().reshape(exact.shape), exact, rtol=1e-5, atol=1e-5)
