"""Our hooks and loop: named in a config, added by our commands, or missing under a bare Runner."""

import pytest
import torch
from helpers import NO_VAL, REPO, as_first_release, labelled_samples, tiny_config, tiny_model
from mmengine import Config
from mmengine.logging import MessageHub
from mmengine.runner import EpochBasedTrainLoop, Runner
from mmseg.models.decode_heads import FCNHead
from mmseg.registry import MODELS

from mmseg_vbll.engine import VBLLHook, add_training_hooks
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models import HetVBLLSegformerHead

ADD_HOOK = "--cfg-options default_hooks.vbll.type=VBLLHook"


@MODELS.register_module(force=True)
class MyHead(HetVBLLSegformerHead):
    pass


@MODELS.register_module(force=True)
class PlainHeadBesideVBLL(FCNHead):
    pass


class MyHook(VBLLHook):
    pass


def test_the_shipped_configs_name_all_that_runs():
    paths = sorted(REPO.glob("configs/[!_]*/*.py"))
    assert paths and [path.name for path in paths if add_training_hooks(Config.fromfile(path))] == []


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (dict(by_epoch=False), "SafeIterBasedTrainLoop"),
        (dict(type="mmengine.IterBasedTrainLoop"), "SafeIterBasedTrainLoop"),
        (dict(type=EpochBasedTrainLoop), "SafeEpochBasedTrainLoop"),
        (dict(type="MyLoop"), "MyLoop"),
    ],
)
@pytest.mark.parametrize("head", ["VBLLWrapperHead", "MyHead", MyHead, "FCNHead", "PlainHeadBesideVBLL"])
def test_a_config_gets_what_it_lacks_once(loop, expected, head):
    cfg = Config(
        dict(
            model=dict(decode_head=dict(type=head)),
            train_cfg=dict(loop, val_interval=7),
            optim_wrapper=dict(optimizer=dict(type="SGD")),
            custom_hooks=[dict(type="CheckpointHook", interval=5)],
        )
    )
    assert "custom_hooks.0.type=SafeCheckpointHook" in add_training_hooks(cfg)
    assert cfg.train_cfg == dict(type=expected, val_interval=7)
    assert cfg.default_hooks == dict(
        checkpoint=dict(type="SafeCheckpointHook", interval=1), vbll=dict(type="VBLLHook")
    )
    assert cfg.custom_hooks == [dict(type="SafeCheckpointHook", interval=5)]
    # A stock model's single group must stay, or its checkpoints could not be resumed.
    assert ("paramwise_cfg" in cfg.optim_wrapper) == (head not in ("FCNHead", "PlainHeadBesideVBLL"))
    assert cfg.custom_imports.imports == ["mmseg_vbll"] and add_training_hooks(cfg) == []


def test_a_subclass_of_the_hook_gets_no_second_one():
    cfg = Config(dict(custom_hooks=[dict(type=MyHook)]))
    assert add_training_hooks(cfg) == ["default_hooks.checkpoint.type=SafeCheckpointHook"]


def test_the_hook_alone_trains_as_a_completed_config_does(data_root, tmp_path):
    options = NO_VAL | {"optim_wrapper.paramwise_cfg": None, "optim_wrapper.clip_grad": None}
    options["param_scheduler"] = [dict(type="LinearLR", start_factor=0.1, end=3, by_epoch=False)]
    options["auto_scale_lr"] = dict(enable=True, base_batch_size=1)
    options |= {"default_hooks.checkpoint.interval": 4, "default_hooks.checkpoint.save_optimizer": False}
    names = ("hook", "completed")
    hook, completed = (as_first_release(tiny_config(data_root, tmp_path / name, **options)) for name in names)
    hook.merge_from_dict({"default_hooks.vbll.type": "VBLLHook"})
    add_training_hooks(completed)
    for cfg in (hook, completed):
        Runner.from_cfg(cfg).train()
    saved = [torch.load(tmp_path / name / "iter_4.pth", weights_only=True) for name in names]
    assert [one["meta"]["vbll_dataset_sizes"] for one in saved] == [dict(decode_head=6000)] * 2
    assert saved[0]["state_dict"]["decode_head.novelty.fitted"]
    torch.testing.assert_close(saved[0]["state_dict"], saved[1]["state_dict"], rtol=0, atol=0)


def train_by_hand(model):
    model(torch.randn(1, 3, 32, 32), labelled_samples(torch.zeros(1, 32, 32).long()), mode="loss")


@pytest.mark.parametrize("dataset_size", [None, 10])
def test_training_without_the_hook_is_refused_before_the_first_update(dataset_size, data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path, **NO_VAL, **{"model.decode_head.dataset_size": dataset_size})
    other_model, runner = tiny_model(), Runner.from_cfg(as_first_release(cfg))
    with pytest.raises(ConfigError, match=f"cannot train without VBLLHook.*{ADD_HOOK}"):
        runner.train()
    assert not runner.optim_wrapper.optimizer.state and not list(tmp_path.glob("*.pth"))
    train_by_hand(other_model)


def test_an_interrupted_runner_does_not_stop_training_by_hand(tmp_path):
    hub = MessageHub.get_instance(str(tmp_path))
    hub.update_info("loop_stage", "train")
    try:
        train_by_hand(tiny_model())
    finally:
        hub.pop_info("loop_stage")


def test_testing_without_the_hook_says_what_is_not_checked(trained, data_root, tmp_path, capsys):
    cfg = tiny_config(data_root, tmp_path, load_from=str(trained.checkpoint))
    cfg.default_hooks.uncertainty.test_images = 0
    expected = Runner.from_cfg(cfg).test()
    assert ADD_HOOK not in capsys.readouterr().out
    assert Runner.from_cfg(as_first_release(cfg)).test() == pytest.approx(expected, nan_ok=True)
    assert capsys.readouterr().out.count(ADD_HOOK) == 1


@pytest.mark.parametrize("hook", [True, False])
def test_stock_tta_is_refused_with_or_without_the_hook(hook, data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path)
    cfg.model = dict(type="SegTTAModel", module=cfg.model)
    del cfg.default_hooks["uncertainty"]
    with pytest.raises(ConfigError, match="UncertaintyTTAModel"):
        Runner.from_cfg(cfg if hook else as_first_release(cfg)).test()
