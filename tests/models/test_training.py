"""Training through mmengine's Runner."""

import pytest
import torch
from helpers import NO_VAL, VARIANTS, tiny_config
from mmengine.runner import Runner

from mmseg_vbll.errors import CheckpointError

LAST_LAYER = ("decode_head.conv_seg", "decode_head.posterior", "decode_head.loss_decode")
# Saving is the slowest part of a tiny run.
ONE_STEP = {"train_cfg.max_iters": 1, "default_hooks.checkpoint": None}


@pytest.fixture
def train(data_root, tmp_path):
    def run(variant="het-vbll", steps="3k", folder="", **options):
        runner = Runner.from_cfg(tiny_config(data_root, tmp_path / folder, variant, steps, **NO_VAL | options))
        runner.train()
        return runner

    return run


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name].cpu())}


def steps_logged(runner):
    return len(runner.message_hub.get_scalar("train/decode.loss_bound").data[0])


@pytest.mark.parametrize("variant", VARIANTS)
def test_train_resume_test_and_export(variant, train, data_root, tmp_path):
    train(variant, **{"train_cfg.max_iters": 2})
    resumed = train(variant, resume=True)
    assert (resumed.iter, steps_logged(resumed)) == (4, 4)
    assert resumed.optim_wrapper.optimizer.state_dict()["state"][0]["step"] == 4

    options = {
        "load_from": str(tmp_path / "iter_4.pth"),
        "default_hooks.uncertainty.out_dir": str(tmp_path / "out"),
    }
    metrics = Runner.from_cfg(tiny_config(data_root, tmp_path, variant, **options)).test()
    assert 0 < metrics["mIoU"] <= 100
    assert sorted(path.name for path in (tmp_path / "out/test/maps").iterdir()) == ["0.npz", "1.npz", "2.npz"]


def test_the_model_learns(train):
    options = {"train_cfg.max_iters": 60, "optim_wrapper.optimizer.lr": 0.02, "default_hooks.checkpoint": None}
    # All six images, so that BatchNorm's statistics in training are those of prediction.
    options["train_dataloader.batch_size"] = 6
    runner = train(**options, param_scheduler=[dict(type="PolyLR", by_epoch=False)])
    assert runner.test()["mIoU"] > 50
    model = runner.model.eval()
    samples = model.val_step(next(iter(runner.train_dataloader)))
    seen = torch.cat([sample.novelty.data[sample.gt_sem_seg.data < 11] for sample in samples])
    assert abs(seen.mean()) < 0.4 and 0.6 < seen.std() < 1.4
    stripes = (4 * (torch.arange(64.0) % 2) - 2).expand(1, 3, 48, 64)
    assert model.predict(stripes.to(seen))[0].novelty.data.mean() > 1.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"train_dataloader.batch_size": 3}, 6000),
        ({"model.decode_head.effective_pixels": 50}, 300),
        ({"model.decode_head.dataset_size": 77}, 77),
    ],
)
def test_dataset_size(train, options, expected):
    assert train(**ONE_STEP | options).model.decode_head.dataset_size == expected


def test_repeating_a_dataset_adds_no_evidence(train, data_root, tmp_path):
    dataset = tiny_config(data_root, tmp_path).train_dataloader.dataset
    first, last = (dict(dataset, indices=indices) for indices in ([0, 1, 2], [2, 3]))
    both = dict(type="ConcatDataset", datasets=[first, last])
    mixed = dict(
        type="MultiImageMixDataset", dataset=dict(type="RepeatDataset", times=5, dataset=both), pipeline=[]
    )
    runner = train(**ONE_STEP, **{"train_dataloader.dataset": dict(mixed, _delete_=True)})
    assert runner.model.decode_head.dataset_size == 4000


def test_dataset_size_survives_a_resume_but_not_a_new_run(train, tmp_path):
    train(**{"model.decode_head.effective_pixels": 50, "train_cfg.max_iters": 2})
    assert train(resume=True).model.decode_head.dataset_size == 300
    new = train(load_from=str(tmp_path / "iter_2.pth"), folder="new", **ONE_STEP)
    assert new.model.decode_head.dataset_size == 6000


def test_the_posterior_gets_no_weight_decay_and_gradients_are_clipped(train):
    runner = train(**ONE_STEP, **{"optim_wrapper.clip_grad": None})
    groups = runner.optim_wrapper.optimizer.param_groups
    decay = {parameter: group["weight_decay"] for group in groups for parameter in group["params"]}
    for name, parameter in runner.model.named_parameters():
        assert (decay[parameter] == 0) == (name.startswith(LAST_LAYER) or "norm" in name), name
    # After one step, Adam's first moment is a tenth of the gradient that it was given.
    moments = torch.cat([state["exp_avg"].flatten() for state in runner.optim_wrapper.optimizer.state.values()])
    assert runner.message_hub.get_scalar("train/grad_norm").current() > 1.5
    assert float(10 * moments.norm()) == pytest.approx(1, rel=1e-3)


def test_a_config_with_one_decayed_group_spares_the_posterior(train):
    runner = train(**ONE_STEP, **{"optim_wrapper.paramwise_cfg": None})
    decay = {p: group["weight_decay"] for group in runner.optim_wrapper.param_groups for p in group["params"]}
    head = runner.model.decode_head
    assert {decay[parameter] for parameter in head.posterior_parameters()} == {0}
    assert decay[head.fusion_conv.conv.weight] == 0.01


def test_averaged_weights_are_saved_with_the_last_novelty(train, tmp_path):
    runner = train(custom_hooks=[dict(type="EMAHook", update_buffers=True)])
    saved = weights(tmp_path / "iter_4.pth")
    for name, values in runner.model.decode_head.novelty.state_dict().items():
        assert torch.equal(saved[f"decode_head.novelty.{name}"], values.cpu())


def test_frozen_features_and_their_statistics_stay_as_loaded(train, trained_stock):
    options = {"load_from": str(trained_stock.checkpoint), "default_hooks.checkpoint": None}
    runner = train("het-vbll-frozen", "1k", **options)
    stock, after = weights(trained_stock.checkpoint), runner.model.state_dict()
    assert changed(stock, after) == {"decode_head.conv_seg.weight", "decode_head.conv_seg.bias"}
    # Four steps of 0.001 from the stock mean.
    name = "decode_head.conv_seg.weight"
    assert (stock[name] - after[name].cpu()).abs().max() < 0.005
    assert after["decode_head.posterior.noise.mean"].abs().sum() > 0


def test_freezing_needs_a_checkpoint_with_all_the_features(train, trained_stock, tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint was loaded"):
        train("het-vbll-frozen", "1k", load_from=None)
    backbone = {name: value for name, value in weights(trained_stock.checkpoint).items() if "backbone" in name}
    torch.save(backbone, tmp_path / "backbone.pth")
    with pytest.raises(CheckpointError, match=r"does not fit at decode_head\.convs"):
        train("het-vbll-frozen", "1k", load_from=str(tmp_path / "backbone.pth"))


def test_fine_tuning_starts_after_the_warm_up_and_resumes_from_its_own_checkpoint(train, trained_stock, tmp_path):
    options = {"load_from": str(trained_stock.checkpoint), "model.head_warmup_iters": 2, "resume": True}
    stock = weights(trained_stock.checkpoint)
    first = train("het-vbll-finetune", "1k", **options, **{"train_cfg.max_iters": 2})
    assert steps_logged(first) == 2
    assert all(name.startswith(LAST_LAYER) for name in changed(stock, weights(tmp_path / "iter_2.pth")))

    second = train("het-vbll-finetune", "1k", **options)
    history = second.message_hub.get_scalar("train/loss").data[0]
    assert list(history[:2]) == list(first.message_hub.get_scalar("train/loss").data[0])
    assert second.message_hub.get_info("iter") == 3 and len(history) == 4
    moved = changed(stock, weights(tmp_path / "iter_4.pth"))
    assert {"backbone.layers.0.0.projection.weight", "decode_head.fusion_conv.bn.running_mean"} <= moved
    log = next(tmp_path.glob(f"{second.timestamp}/*.log")).read_text()
    assert "resumed epoch: 0, iter: 2" in log and "resumed key" not in log


def test_testing_a_stock_checkpoint_is_refused(trained_stock, data_root, tmp_path):
    with pytest.raises(CheckpointError, match="has no posterior"):
        Runner.from_cfg(tiny_config(data_root, tmp_path, load_from=str(trained_stock.checkpoint))).test()


@pytest.mark.cuda
def test_mixed_precision_training(train):
    runner = train(**{"optim_wrapper.type": "AmpOptimWrapper", "optim_wrapper.loss_scale": "dynamic"})
    assert all(parameter.is_cuda and parameter.isfinite().all() for parameter in runner.model.parameters())


def test_training_from_a_checkpoint_that_does_not_fit_must_be_asked_for(train, trained, tmp_path):
    options = {"load_from": str(trained.checkpoint), "model.decode_head.channels": 8, "train_cfg.max_iters": 1}
    with pytest.raises(CheckpointError, match=r"does not fit the config.*partial_checkpoint=True"):
        train(**options)
    train(**options, **{"model.partial_checkpoint": True})
    assert (tmp_path / "iter_1.pth").is_file()
