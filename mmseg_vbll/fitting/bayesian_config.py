"""Turn a stock model's config and weights into those of its Bayesian form."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine import Config
from mmseg.evaluation import IoUMetric
from mmseg.models import CascadeEncoderDecoder, EncoderDecoder
from mmseg.models.decode_heads import SegformerHead
from mmseg.registry import METRICS, MODELS
from torch import Tensor, nn

from mmseg_vbll.compat.configs import import_plugin, metrics_of, registered_class
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.last_layer import NOISE_VARIANCE
from mmseg_vbll.inference.loading import remove_downloads
from mmseg_vbll.models.heads.losses import default_loss
from mmseg_vbll.models.heads.segformer import LinearSegformerHead
from mmseg_vbll.models.heads.wrapper import VBLLAddedLayerHead, needs_added_layer
from mmseg_vbll.models.segmentors.base import CONFIG_VERSION

SEGFORMER_HEADS = {
    "vbll": "VBLLSegformerHead",
    "t-vbll": "TVBLLSegformerHead",
    "het-vbll": "HetVBLLSegformerHead",
}
# mmseg's default for a one-channel head.
_STOCK_THRESHOLD = 0.3
#: A config's `model.decode_head`, which is a list for a cascade.
HeadSettings = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def _check_is_stock(model: Mapping[str, Any], source: str) -> None:
    expected = CascadeEncoderDecoder if isinstance(model.get("decode_head"), list) else EncoderDecoder
    if registered_class(model, MODELS) is not expected:
        raise ConfigError(
            f"{source} has model.type={model.get('type')!r}, which `fit` cannot convert. Give a config with "
            "model.type='EncoderDecoder', or 'CascadeEncoderDecoder' with a list of decode heads."
        )


def _stages(decode_head: HeadSettings) -> list[Mapping[str, Any]]:
    return [decode_head] if isinstance(decode_head, Mapping) else list(decode_head)


def _bayesian_head(decode_head: HeadSettings, variant: str) -> dict[str, Any]:
    *earlier, stock = _stages(decode_head)
    head, stock_class = dict(stock), registered_class(stock, MODELS)
    if needs_added_layer(stock_class):
        # The data checks read these two from the config.
        source = stock.get("kernel_generate_head", stock)
        labels = {key: source[key] for key in ("num_classes", "ignore_index") if key in source}
        return dict(type="VBLLAddedLayerHead", stock_head=head, variant=variant, **labels)
    if stock_class is SegformerHead:
        head.update(type=SEGFORMER_HEADS[variant])
    elif stock_class is LinearSegformerHead:
        head.update(type=SEGFORMER_HEADS[variant], linear_projections=True)
    else:
        head.update(type="VBLLWrapperHead", head_type=stock["type"], variant=variant)
    if earlier:
        head.update(earlier_stages=earlier)
    if _has_one_logit(head):
        head.update(num_classes=2, out_channels=2, threshold=None)
    return head


def fitting_loss(variant: str) -> dict[str, Any]:
    """Return the settings of the paper's bound for a last layer that `fit` adds."""
    if variant not in SEGFORMER_HEADS:
        raise ConfigError(f"variant={variant!r} is unknown. Choose from {', '.join(SEGFORMER_HEADS)}.")
    # Σ follows 2α. A learned α would grow to loosen the prior, and leave the range where prediction is quick.
    fixed_alpha = {} if variant == "vbll" else dict(alpha=NOISE_VARIANCE / 2, learn_alpha=False)
    return dict(type=default_loss(variant), **fixed_alpha)


def copy_for_new_run(original: Config) -> Config:
    """Copy a config, so that a later run neither writes to the original's folder nor resumes its training."""
    cfg = Config(copy.deepcopy(original.to_dict()), filename=original.filename)
    cfg.pop("work_dir", None)
    cfg.resume = False
    return cfg


def bayesian_config(stock: Config, variant: str, marginal: bool) -> Config:
    """Return the same network, data and schedule with a Bayesian last layer, and no weights to download."""
    loss = fitting_loss(variant)
    cfg = copy_for_new_run(stock)
    _check_is_stock(cfg.get("model", {}), stock.filename)
    remove_downloads(cfg.model)
    cfg.model.update(type="UncertaintyEncoderDecoder", config_version=CONFIG_VERSION)

    cfg.model.pop("num_stages", None)
    cfg.model.decode_head = _bayesian_head(cfg.model.decode_head, variant)
    head = cfg.model.decode_head
    head.loss_decode = dict(type="MarginalBoundLoss") if marginal else loss
    if marginal and variant == "het-vbll":
        # The default would hold Σ nearly constant.
        head.noise_prior_scale = 10.0

    import_plugin(cfg)
    cfg.tta_model = dict(type="UncertaintyTTAModel")
    # Saving the maps of a whole test set by default could fill the disk.
    hook = dict(type="UncertaintyMapHook", test_images=8)
    cfg.default_hooks = {**(cfg.get("default_hooks") or {}), "uncertainty": hook}
    for metric in (*metrics_of(cfg, "val"), *metrics_of(cfg, "test")):
        if registered_class(metric, METRICS) is IoUMetric:
            metric["type"] = "UncertaintyMetric"
    return cfg


def _has_one_logit(head: Mapping[str, Any]) -> bool:
    # Segmenter gives a logit for each class, whatever its out_channels.
    one_channel = 1 in (head.get("out_channels"), head.get("num_classes"))
    return one_channel and not needs_added_layer(registered_class(head, MODELS))


def threshold_logit(decode_head: HeadSettings) -> float:
    """Return the logit above which a one-channel head predicts foreground; 0 for other heads."""
    head = _stages(decode_head)[-1]
    threshold = (head.get("threshold") or _STOCK_THRESHOLD) if _has_one_logit(head) else 0.5
    return math.log(threshold / (1 - threshold))


def with_logit_for_each_class(state: Mapping[str, Tensor], head: Mapping[str, Any]) -> dict[str, Tensor]:
    """Split a one-channel head's logit in two, which are equal where its probability meets its threshold."""
    state = dict(state)
    weight, bias = "decode_head.conv_seg.weight", "decode_head.conv_seg.bias"
    if _has_one_logit(head) and weight in state and bias in state:
        state[bias] = state[bias] - threshold_logit(head)
        state |= {name: torch.cat([-state[name], state[name]]) / 2 for name in (weight, bias)}
    return state


def bayesian_weights(state: Mapping[str, Tensor], decode_head: HeadSettings, head: nn.Module) -> dict[str, Tensor]:
    """Rename and reshape a stock model's weights for the Bayesian model that has this `head`.

    `decode_head` is the stock config's. The posterior is left out.
    """
    *earlier, last = _stages(decode_head)
    prefixes = {f"decode_head.{index}.": f"decode_head.earlier_stages.{index}." for index in range(len(earlier))}
    prefixes |= {f"decode_head.{len(earlier)}.": "decode_head."} if earlier else {}
    added: dict[str, Tensor] = {}
    if isinstance(head, VBLLAddedLayerHead):
        prefixes, added = {"decode_head.": "decode_head.stock_head."}, head.conv_seg.state_dict()

    def renamed(name: str) -> str:
        return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

    weights = with_logit_for_each_class({renamed(name): values for name, values in state.items()}, last)
    return weights | {f"decode_head.conv_seg.{name}": values for name, values in added.items()}
