"""Merge an optimiser's groups of equal settings, and split them again in a checkpoint that is loaded.

`paramwise_cfg` makes a group of each parameter, and on a GPU AdamW launches about 8 operators for each group.
A run is resumed into the config's groups and merged afterwards. So a checkpoint whose groups were never merged
loads as it is, and a config may change which groups are equal.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from mmengine.runner import Runner

from mmseg_vbll.errors import CheckpointError

#: A checkpoint's key for what `merge_groups` returns.
LAYOUT_KEY = "vbll_merged_groups"
_LAYOUT_VERSION = 1


def _select(values: list, indices: Sequence[int], groups: int) -> list:
    """Pick from a scheduler's list, which has a value for each group and may end with one for the base rate."""
    return [values[index] for index in indices] + values[groups:]


def merge_groups(runner: Runner) -> dict[str, Any] | None:
    """Merge the groups in the optimiser and its schedulers. Returns their layout, or None if they must stay.

    For each of the config's groups, the layout has the index of the one that it joined, and its size.
    It also names each scheduler's lists that have a value for each group.
    """
    wrapper, schedulers = runner.optim_wrapper, runner.param_schedulers or []
    # Another optimiser, such as a sharded one, may keep a table of its groups.
    if not type(wrapper.optimizer).__module__.startswith("torch.optim."):
        return None
    groups, length = wrapper.optimizer.param_groups, len(wrapper.param_groups)
    lists = [
        {name: values for name, values in vars(each).items() if isinstance(values, list) and len(values) == length}
        for each in schedulers
    ]
    settings = [
        (group | dict(params=None), [values[index] for named in lists for values in named.values()])
        for index, group in enumerate(groups)
    ]
    firsts = [settings.index(each) for each in settings]
    kept = sorted(set(firsts))
    targets = [kept.index(first) for first in firsts]

    merged = [groups[first] | dict(params=[]) for first in kept]
    for group, target in zip(groups, targets, strict=True):
        merged[target]["params"] += group["params"]
    wrapper.optimizer.param_groups = merged
    for scheduler, named in zip(schedulers, lists, strict=True):
        vars(scheduler).update({name: _select(values, kept, len(groups)) for name, values in named.items()})
    sizes = [len(group["params"]) for group in groups]
    return dict(version=_LAYOUT_VERSION, targets=targets, sizes=sizes, lists=[list(named) for named in lists])


def _split_optimizer_state(saved: dict[str, Any], targets: Sequence[int], sizes: Sequence[int]) -> None:
    merged_ids = [iter(group["params"]) for group in saved["param_groups"]]
    groups = []
    ids: list[int] = []
    for target, size in zip(targets, sizes, strict=True):
        # torch numbers the parameters in the order of their groups.
        groups.append(saved["param_groups"][target] | dict(params=list(range(len(ids), len(ids) + size))))
        ids += itertools.islice(merged_ids[target], size)
    saved["param_groups"] = groups
    saved["state"] = {new: saved["state"][old] for new, old in enumerate(ids) if old in saved["state"]}


def split_groups(checkpoint: dict[str, Any]) -> None:
    """Make a checkpoint's optimiser and schedulers what they would be with the config's groups."""
    if not (layout := checkpoint.pop(LAYOUT_KEY, None)):
        return
    if layout["version"] > _LAYOUT_VERSION:
        raise CheckpointError("The checkpoint's optimiser was saved by a later mmseg-vbll. Upgrade mmseg-vbll.")
    targets = layout["targets"]
    if "optimizer" in checkpoint:
        _split_optimizer_state(checkpoint["optimizer"], targets, layout["sizes"])
    for state, names in zip(checkpoint.get("param_schedulers", ()), layout["lists"], strict=False):
        state.update({name: _select(state[name], targets, max(targets) + 1) for name in names if name in state})
