"""Turn a stock model's config and weights into those of its Bayesian form."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from mmengine import Config
from mmseg.models import EncoderDecoder
from mmseg.models.decode_heads import SegformerHead
from mmseg.registry import MODELS
from torch import Tensor

from mmseg_vbll.apis.fitting.last_layer import NOISE_VARIANCE
from mmseg_vbll.compat.configs import metrics_of
from mmseg_vbll.errors import ConfigError
from mmseg_vbll.loading.reading import remove_downloads
from mmseg_vbll.models.heads.losses import default_loss
from mmseg_vbll.models.heads.segformer import LinearSegformerHead
from mmseg_vbll.models.segmentors.base import CONFIG_VERSION

SEGFORMER_HEADS = {
    "vbll": "VBLLSegformerHead",
    "t-vbll": "TVBLLSegformerHead",
    "het-vbll": "HetVBLLSegformerHead",
}
# What mmseg takes where a one-channel head names no threshold.
_STOCK_THRESHOLD = 0.3


def _check_is_stock(model: Mapping[str, Any], source: str) -> None:
    name = model.get("type")
    if name == "UncertaintyEncoderDecoder":
        raise ConfigError(f"{source} is Bayesian already. Give the config and checkpoint of a stock model.")
    if not isinstance(name, str) or MODELS.get(name) is not EncoderDecoder:
        raise ConfigError(
            f"{source} builds {name}, whose way from features to labels is its own. "
            "Give a config with model.type='EncoderDecoder'."
        )


def import_plugin(cfg: Config) -> None:
    """Add this package to the config's `custom_imports`."""
    settings = cfg.get("custom_imports") or {}
    imports = settings.get("imports") or []
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = {**settings, "imports": list(dict.fromkeys(["mmseg_vbll", *imports]))}


def bayesian_config(stock: Config, variant: str, marginal: bool) -> Config:
    """The same network, data and schedule, with a Bayesian last layer, and nothing to download."""
    if variant not in SEGFORMER_HEADS:
        raise ConfigError(f"variant={variant!r} is unknown. Choose from {', '.join(SEGFORMER_HEADS)}.")
    cfg = Config(copy.deepcopy(stock.to_dict()), filename=stock.filename)
    _check_is_stock(cfg.get("model", {}), stock.filename)
    remove_downloads(cfg.model)
    cfg.model.update(type="UncertaintyEncoderDecoder", config_version=CONFIG_VERSION)

    head = cfg.model.decode_head
    if MODELS.get(head.type) is SegformerHead:
        head.type = SEGFORMER_HEADS[variant]
    elif MODELS.get(head.type) is LinearSegformerHead:
        head.update(type=SEGFORMER_HEADS[variant], linear_projections=True)
    else:
        head.update(type="VBLLWrapperHead", head_type=head.type, variant=variant)
    head.loss_decode = dict(type="MarginalBoundLoss" if marginal else default_loss(variant))
    if head.loss_decode.type == "KnowlesMinkaBoundLoss":
        # Σ follows 2α. A learned α would grow to loosen the prior, and leave the range where prediction is quick.
        head.loss_decode.update(alpha=NOISE_VARIANCE / 2, learn_alpha=False)
    elif marginal and variant == "het-vbll":
        # The default would hold Σ nearly constant.
        head.noise_prior_scale = 10.0
    if _has_one_logit(head):
        head.update(num_classes=2, out_channels=2, threshold=None)

    import_plugin(cfg)
    cfg.tta_model = dict(type="UncertaintyTTAModel")
    # The maps of a whole test set could fill a disk unasked.
    hook = dict(type="UncertaintyMapHook", test_images=8)
    cfg.default_hooks = {**(cfg.get("default_hooks") or {}), "uncertainty": hook}
    for metric in (*metrics_of(cfg, "val"), *metrics_of(cfg, "test")):
        if metric.get("type") in ("IoUMetric", "mmseg.IoUMetric"):
            metric["type"] = "UncertaintyMetric"
    # These would send a later run into the stock model's folder, and resume its training.
    cfg.pop("work_dir", None)
    cfg.resume = False
    return cfg


def _has_one_logit(head: Mapping[str, Any]) -> bool:
    return 1 in (head.get("out_channels"), head.get("num_classes"))


def threshold_logit(head: Mapping[str, Any]) -> float:
    """The logit above which a one-channel head predicts foreground; 0 for other heads."""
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
