"""Merged optimiser groups: the same training with less work on a device, also after resuming."""

import copy
import shutil

import pytest
import torch
from helpers import NARROW, NO_VAL, tiny_config
from mmengine.optim import OneCycleLR, OptimWrapper
from mmengine.runner import Runner

from mmseg_vbll.engine import vbll_hook
from mmseg_vbll.engine.optimizer import move_step_counts_to_cpu
from mmseg_vbll.engine.parameter_groups import LAYOUT_KEY, merge_groups, split_groups
from mmseg_vbll.errors import CheckpointError

OPTIONS = NO_VAL | {
    # The cosine reads each group's base rate from its own state.
    "param_scheduler": [
        dict(type="LinearLR", start_factor=0.5, end=3, by_epoch=False),
        dict(type="CosineAnnealingLR", eta_min_ratio=0.3, end=4, by_epoch=False),
    ],
    "optim_wrapper.optimizer.weight_decay": 5.0,
    # The rounding of the gradients' norm depends on their order. This limit is never reached.
    "optim_wrapper.clip_grad.max_norm": 1e9,
    # At step 2, most parameters have no state yet.
    "model.head_warmup_iters": 2,
}


def train(data_root, work_dir, start=None, **options):
    if start:
        work_dir.mkdir()
        shutil.copy(start, work_dir)
        options["default_hooks.checkpoint"] = None
    runner = Runner.from_cfg(tiny_config(data_root, work_dir, resume=bool(start), **OPTIONS | options))
    runner.train()
    return runner


def settings_and_state(runner):
    """By the name of each parameter."""
    optimizer = runner.optim_wrapper.optimizer
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    return {
        name: (values, groups[values]["lr"], groups[values]["weight_decay"], optimizer.state[values])
        for name, values in runner.model.named_parameters()
    }


def test_merged_groups_train_and_resume_exactly_as_separate_ones_do(data_root, tmp_path, monkeypatch):
    # This rate parts the head's groups from the backbone's, with which they were merged.
    changed = {"optim_wrapper.paramwise_cfg.custom_keys.head": dict(lr_mult=3.0)}
    old, new = tmp_path / "separate/iter_2.pth", tmp_path / "merged/iter_2.pth"
    with monkeypatch.context() as patch:
        patch.setattr(vbll_hook, "merge_groups", lambda runner: None)
        straight = train(data_root, old.parent)
        resumed = train(data_root, tmp_path / "resumed", old)
        faster = train(data_root, tmp_path / "faster", old, **changed)
    for found, expected in [
        (train(data_root, new.parent), straight),
        (train(data_root, tmp_path / "from_old", old), resumed),
        (train(data_root, tmp_path / "from_new", new), resumed),
        (train(data_root, tmp_path / "changed", new, **changed), faster),
    ]:
        assert len(found.optim_wrapper.optimizer.param_groups) <= 6
        assert len(expected.optim_wrapper.optimizer.param_groups) > 100
        torch.testing.assert_close(settings_and_state(found), settings_and_state(expected), rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(5))
def test_splitting_undoes_merging_for_any_groups(seed):
    torch.manual_seed(seed)
    groups = [
        dict(params=[torch.nn.Parameter(torch.randn(2)) for _ in range(size + 1)], weight_decay=decay / 10)
        for size, decay in torch.randint(2, (12, 2)).tolist()
    ]
    wrapper = OptimWrapper(torch.optim.AdamW(groups))
    # Equal groups that a scheduler tells apart must stay apart.
    scheduler = OneCycleLR(wrapper, eta_max=(1 + torch.randint(2, (13,))).tolist(), total_steps=9, by_epoch=False)
    wrapper.update_params(sum(group["params"][0].square().sum() for group in groups[::2]))
    scheduler.step()

    def saved():
        return copy.deepcopy(dict(optimizer=wrapper.state_dict(), param_schedulers=[scheduler.state_dict()]))

    before = saved()
    layout = merge_groups(type("Runner", (), dict(optim_wrapper=wrapper, param_schedulers=[scheduler])))
    assert len(wrapper.optimizer.param_groups) <= 4
    split_groups(after := saved() | {LAYOUT_KEY: layout})
    torch.testing.assert_close(after["optimizer"].pop("state"), before["optimizer"].pop("state"), rtol=0, atol=0)
    assert after == before
    with pytest.raises(CheckpointError, match="Upgrade mmseg-vbll"):
        split_groups({LAYOUT_KEY: layout | dict(version=2)})


def test_a_stock_model_keeps_its_groups_so_that_mmseg_can_resume_it(trained_stock):
    saved = torch.load(trained_stock.checkpoint, weights_only=True)
    assert len(saved["optimizer"]["param_groups"]) > 100 and LAYOUT_KEY not in saved


def test_a_step_takes_few_operators_in_adamw_and_reads_nothing_back():
    pytest.importorskip("triton")
    from count_training_work import count_step
    from speed.subjects import Subjects
    from speed.training import step_config

    subjects = Subjects(None, None, "meta")
    cfg = step_config(subjects, True, 64)
    cfg.merge_from_dict(NARROW)
    optimizer, step = count_step(cfg, subjects.batch(1, 64, 64, 19))
    assert 0 < optimizer.operators.total() <= 40 and not optimizer.waits
    # mmseg's copies of the batch to the device remain.
    assert step.waits and all(place.endswith(("data_preprocessor.py", "data_element.py")) for place in step.waits)


def test_step_counts_that_were_loaded_onto_a_device_go_back_to_the_cpu():
    pytest.importorskip("triton")
    from device_work import counting

    weight = torch.nn.Parameter(torch.empty(3, device="meta"))
    optimizer, weight.grad = torch.optim.AdamW([weight], foreach=True), torch.empty_like(weight)
    state = {name: torch.empty_like(weight) for name in ("exp_avg", "exp_avg_sq")}
    saved = optimizer.state_dict() | dict(state={0: state | dict(step=torch.ones((), device="meta"))})
    with counting():
        move_step_counts_to_cpu(dict(optimizer=saved))
    optimizer.load_state_dict(saved)
    with counting() as work:
        optimizer.step()
    assert not work.waits and optimizer.state[weight]["step"] == 2


@pytest.mark.cuda
def test_a_run_resumed_on_a_gpu_has_merged_groups_and_its_step_counts_on_the_cpu(data_root, tmp_path):
    train(data_root, tmp_path / "first")
    optimizer = train(data_root, tmp_path / "second", tmp_path / "first/iter_2.pth").optim_wrapper.optimizer
    assert len(optimizer.param_groups) <= 6 and len(optimizer.state) > 100
    assert all(state["step"].is_cpu and state["exp_avg"].is_cuda for state in optimizer.state.values())
