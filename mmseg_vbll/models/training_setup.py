"""What a Bayesian head needs from the Runner. The head attaches this itself, so no config can forget it."""

from typing import Any

import torch
from mmengine.dataset import ClassBalancedDataset, RepeatDataset
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch.utils.data import ConcatDataset

from mmseg_vbll.compat.safe_training import guard_training
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.novelty_update import NoveltyUpdate

_META_KEY = "vbll_dataset_sizes"
_MAX_GRAD_NORM = 1.0


def count_images(dataset: Any) -> int:
    """The length of a dataset without its repeats, which carry no new evidence."""
    if isinstance(dataset, RepeatDataset | ClassBalancedDataset):
        return count_images(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return sum(count_images(part) for part in dataset.datasets)
    return len(dataset)


def _remove_weight_decay(optimizer: torch.optim.Optimizer, parameters: list[torch.nn.Parameter]) -> None:
    ours = set(parameters)
    for group in optimizer.param_groups:
        if not group.get("weight_decay") or ours.isdisjoint(group["params"]):
            continue
        if not ours.issuperset(group["params"]):
            raise ConfigError(
                "optim_wrapper would decay the posterior, which its prior already regularises, because all "
                "parameters share one group. Add paramwise_cfg=dict(custom_keys={}) to optim_wrapper."
            )
        group["weight_decay"] = 0.0


class TrainingSetup(Hook):
    """Finds |D| and keeps it across a resume, exempts the posterior from weight decay, and clips gradients."""

    def __init__(self, head: Any, name: str) -> None:
        self._head, self._name = head, name
        self._saved_size: float | None = None

    @classmethod
    def attach(cls, runner: Runner, head: Any) -> None:
        model = runner.model.module if is_model_wrapper(runner.model) else runner.model
        for name, module in model.named_modules():
            # A hook may build other models, such as a teacher, while the Runner is on the stack.
            if module is head:
                guard_training(runner)
                runner.register_hook(cls(head, name))
                runner.register_hook(NoveltyUpdate(head, name))

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._saved_size = checkpoint.get("meta", {}).get(_META_KEY, {}).get(self._name)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint["meta"].setdefault(_META_KEY, {})[self._name] = self._head.dataset_size

    def before_train(self, runner: Runner) -> None:
        if self._head.dataset_size is None:
            self._head.dataset_size = self._find_dataset_size(runner)
        runner.logger.info(f"{self._name}: the KL terms are divided by |D| = {self._head.dataset_size:,.0f}")

        wrapper = runner.optim_wrapper
        _remove_weight_decay(wrapper.optimizer, self._head.posterior_parameters())
        if not wrapper.clip_grad_kwargs:
            runner.logger.info(f"optim_wrapper has no clip_grad; clipping to norm {_MAX_GRAD_NORM}")
            wrapper.clip_func, wrapper.grad_name = torch.nn.utils.clip_grad_norm_, "grad_norm"
            wrapper.clip_grad_kwargs = dict(max_norm=_MAX_GRAD_NORM)

    def _find_dataset_size(self, runner: Runner) -> float:
        size: float = count_images(runner.train_dataloader.dataset) * self._head.effective_pixels
        if runner.iter == 0 or self._saved_size is None:
            return size
        if self._saved_size != size:
            runner.logger.warning(
                f"This config gives |D| = {size:,.0f}, but the resumed run keeps its {self._saved_size:,.0f}. "
                f"To change it, set model.{self._name}.dataset_size."
            )
        return self._saved_size
