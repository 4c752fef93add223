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

from mmseg_vbll.compat.configs import import_plugin, metrics_of
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.fitting.last_layer import NOISE_VARIANCE
from mmseg_vbll.inference.reading import remove_downloads
from mmseg_vbll.models.heads.added_layer import VBLLAddedLayerHead, needs_added_layer
from mmseg_vbll.models.heads.losses import default_loss
from mmseg_vbll.models.heads.segformer import LinearSegformerHead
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
    name = model.get("type")
    expected = CascadeEncoderDecoder if isinstance(model.get("decode_head"), list) else EncoderDecoder
    if not isinstance(name, str) or MODELS.get(name) is not expected:
        raise ConfigError(
            f"{source} has model.type={name!r}, which `fit` cannot convert. Give a config with "
            "model.type='EncoderDecoder', or 'CascadeEncoderDecoder' with a list of decode heads."
        )


def _stages(decode_head: HeadSettings) -> list[Mapping[str, Any]]:
    return [decode_head] if isinstance(decode_head, Mapping) else list(decode_head)


def _bayesian_head(decode_head: HeadSettings, variant: str) -> dict[str, Any]:
    *earlier, stock = _stages(decode_head)
    head, stock_class = dict(stock), MODELS.get(stock["type"])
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
    """The settings of the paper's bound for a last layer that `fit` adds."""
    if variant not in SEGFORMER_HEADS:
        raise ConfigError(f"variant={variant!r} is unknown. Choose from {', '.join(SEGFORMER_HEADS)}.")
    # Σ follows 2α. A learned α would grow to loosen the prior, and leave the range where prediction is quick.
    fixed_alpha = {} if variant == "vbll" else dict(alpha=NOISE_VARIANCE / 2, learn_alpha=False)
    return dict(type=default_loss(variant), **fixed_alpha)


def bayesian_config(stock: Config, variant: str, marginal: bool) -> Config:
    """The same network, data and schedule with a Bayesian last layer, and no weights to download."""
    loss = fitting_loss(variant)
    cfg = Config(copy.deepcopy(stock.to_dict()), filename=stock.filename)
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
        if METRICS.get(metric["type"]) is IoUMetric:
            metric["type"] = "UncertaintyMetric"
    # Otherwise a later run would write to the stock model's folder, and resume its training.
    cfg.pop("work_dir", None)
    cfg.resume = False
    return cfg


def _has_one_logit(head: Mapping[str, Any]) -> bool:
    # Segmenter gives a logit for each class, whatever its out_channels.
    one = 1 in (head.get("out_channels"), head.get("num_classes"))
    return one and not ("type" in head and needs_added_layer(MODELS.get(head["type"])))


def threshold_logit(decode_head: HeadSettings) -> float:
    """The logit above which a one-channel head predicts foreground; 0 for other heads."""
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
    """A stock model's weights, as the Bayesian model with this `head` names and shapes them.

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
