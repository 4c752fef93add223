"""Give a Bayesian head its dataset size |D|, and set up the optimiser for it."""

import torch
from mmengine.runner import Runner

from mmseg_vbll.datasets.wrappers import unique_images
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.heads.base import PosteriorHead

_MAX_GRAD_NORM = 1.0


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


def set_up_optimizer(runner: Runner, head: PosteriorHead) -> None:
    """Exempt the posterior from weight decay, and clip gradients if the config does not."""
    wrapper = runner.optim_wrapper
    _remove_weight_decay(wrapper.optimizer, head.posterior_parameters())
    if not wrapper.clip_grad_kwargs:
        runner.logger.info(f"optim_wrapper has no clip_grad; clipping to norm {_MAX_GRAD_NORM}")
        wrapper.clip_func, wrapper.grad_name = torch.nn.utils.clip_grad_norm_, "grad_norm"
        wrapper.clip_grad_kwargs = dict(max_norm=_MAX_GRAD_NORM)


def set_dataset_size(runner: Runner, name: str, head: PosteriorHead, saved: float | None) -> None:
    """Set |D| unless the config does. A resumed run keeps the value `saved` in its checkpoint."""
    if head.dataset_size is None:
        # Repeats of an image are no new evidence.
        size = sum(1 for _ in unique_images(runner.train_dataloader.dataset)) * head.effective_pixels
        head.dataset_size = size if runner.iter == 0 or saved is None else saved
        if head.dataset_size != size:
            runner.logger.warning(
                f"This config gives |D| = {size:,.0f}, but the resumed run keeps its {saved:,.0f}. "
                f"To change it, set model.{name}.dataset_size."
            )
    runner.logger.info(f"{name}: the KL terms are divided by |D| = {head.dataset_size:,.0f}")
