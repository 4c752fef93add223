"""Our hooks and loop: named in a config, added by our commands, or added to the Runner of an older config."""

import copy

import pytest
import torch
from helpers import NO_VAL, REPO, as_first_release, tiny_config, with_stock_datasets
from mmengine import Config
from mmengine.hooks import CheckpointHook
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmseg_vbll.compat import legacy_runner
from mmseg_vbll.engine import SafeCheckpointHook, SafeIterBasedTrainLoop, add_training_hooks
from mmseg_vbll.errors import ConfigError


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
@pytest.mark.parametrize("head", ["VBLLWrapperHead", "FCNHead"])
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
    assert ("paramwise_cfg" in cfg.optim_wrapper) == (head != "FCNHead")
    assert cfg.custom_imports.imports == ["mmseg_vbll"] and add_training_hooks(cfg) == []


class MyCheckpointHook(CheckpointHook):
    pass


def test_an_old_config_trains_as_a_new_one_which_needs_no_search_for_the_runner(data_root, tmp_path, monkeypatch):
    options = NO_VAL | {"optim_wrapper.paramwise_cfg": None, "optim_wrapper.clip_grad": None}
    old, new = (
        as_first_release(with_stock_datasets(tiny_config(data_root, tmp_path / name, **options)))
        for name in ("old", "new")
    )
    old.default_hooks.checkpoint = None
    runner = Runner.from_cfg(old)
    runner.register_hook(MyCheckpointHook(by_epoch=False))
    runner.train()
    assert isinstance(runner.train_loop, SafeIterBasedTrainLoop)
    assert [
        isinstance(hook, SafeCheckpointHook) for hook in runner.hooks if isinstance(hook, MyCheckpointHook)
    ] == [True]

    monkeypatch.setattr(legacy_runner, "_calling_runner", lambda: None)
    add_training_hooks(new)
    Runner.from_cfg(new).train()
    saved = [torch.load(tmp_path / name / "iter_4.pth", weights_only=True) for name in ("old", "new")]
    assert [one["meta"]["vbll_dataset_sizes"] for one in saved] == [dict(decode_head=6000)] * 2
    assert saved[0]["state_dict"]["decode_head.novelty.fitted"]
    torch.testing.assert_close(saved[0]["state_dict"], saved[1]["state_dict"], rtol=0, atol=0)


def test_an_old_config_whose_weights_were_initialised_ahead_of_the_runner_is_refused(data_root, tmp_path):
    cfg = tiny_config(data_root, tmp_path, **NO_VAL, **{"model.decode_head.dataset_size": 10})
    runner = Runner.from_cfg(as_first_release(with_stock_datasets(cfg)))
    runner.model.init_weights()
    with pytest.raises(ConfigError, match="Leave that call to the Runner"):
        runner.train()


def test_stock_tta_is_refused_with_or_without_the_hook(data_root, tmp_path, monkeypatch):
    cfg = tiny_config(data_root, tmp_path)
    cfg.model = dict(type="SegTTAModel", module=cfg.model)
    with pytest.raises(ConfigError, match="UncertaintyTTAModel"):
        Runner.from_cfg(as_first_release(copy.deepcopy(cfg)))
    monkeypatch.setattr(legacy_runner, "_calling_runner", lambda: None)
    with pytest.raises(ConfigError, match="UncertaintyTTAModel"):
        Runner.from_cfg(cfg).test()
