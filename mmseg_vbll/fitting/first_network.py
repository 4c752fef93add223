"""Load what `fit` starts from: a stock model, a Bayesian one, or a frozen network with no checkpoint."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config
from torch import Tensor

from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.fitting.bayesian_config import bayesian_config, bayesian_weights, fitting_loss
from mmseg_vbll.inference.reading import build_model, build_trained_model, read_checkpoint, read_config
from mmseg_vbll.models import UncertaintyEncoderDecoder
from mmseg_vbll.models.segmentors.checkpoint_checks import BAYESIAN_ENTRIES, check_can_predict, mismatched_keys


@dataclass(frozen=True)
class FirstNetwork:
    """A Bayesian model and its config. `stock_head` has the settings of the head that it was converted from."""

    cfg: Config
    model: UncertaintyEncoderDecoder
    saved_meta: dict[str, Any]
    stock_head: Any = None


def _load_stock_weights(model: UncertaintyEncoderDecoder, state: dict[str, Tensor], source: str) -> None:
    if any(name.startswith(BAYESIAN_ENTRIES) for name in state):
        raise CheckpointError(f"{source} is Bayesian already, and the config is not. Give its own config.")
    own = model.state_dict()
    check_can_predict(
        [name for name in mismatched_keys(own, state) if not name.startswith(BAYESIAN_ENTRIES)], source
    )
    fitting = {name: values for name, values in state.items() if name in own and own[name].shape == values.shape}
    model.load_state_dict(own | fitting)


def _frozen(cfg: Config) -> FirstNetwork:
    backbone, head = cfg.model.get("backbone", {}), cfg.model.get("decode_head")
    if backbone.get("type") != "FrozenDinov2" or not backbone.get("source") or head["type"] != "VBLLDetailHead":
        raise ConfigError(
            f"{cfg.filename} needs a checkpoint. Give its trained weights, or write a config that needs none with "
            "`mmseg-vbll init DATA --backbone dinov2-small`."
        )
    head.setdefault("loss_decode", fitting_loss(head.get("variant", "het-vbll")))
    model = build_model(cfg)
    model.backbone.init_weights()
    del backbone["source"]
    return FirstNetwork(cfg, model, {})


def load_first_network(
    config: str | Path,
    checkpoint: str | Path | None,
    variant: str,
    marginal: bool,
    keep_labels: bool,
    second_opinion: bool,
) -> FirstNetwork:
    """The arguments are those of `fit`."""
    given = read_config(config)
    kind = given.get("model", {}).get("type")
    if second_opinion and (checkpoint is None or kind == "SecondOpinionEncoderDecoder"):
        raise ConfigError(
            f"A second opinion goes with the config and checkpoint of one trained network, and {config} has "
            f"{'no checkpoint' if checkpoint is None else 'two'}. Give both, before --second-opinion."
        )
    if kind is not None and not given.get("train_dataloader"):
        raise ConfigError(
            f"{config} has no train_dataloader. Add one, with the images that the model learned from."
        )
    if kind in ("UncertaintyEncoderDecoder", "SecondOpinionEncoderDecoder") or (kind and checkpoint is None):
        # Only a second opinion gives these two anything to act on.
        flags = {"--variant": variant != "het-vbll", "--keep-labels": keep_labels} if not second_opinion else {}
        for flag, is_set in (flags | {"--marginal": marginal}).items():
            if is_set:
                raise ConfigError(f"{flag} is for a stock model, and {config} is Bayesian. Set it in the config.")
        cfg = Config(copy.deepcopy(given.to_dict()), filename=given.filename)
        cfg.pop("work_dir", None)
        cfg.resume = False
        if checkpoint is None:
            return _frozen(cfg)
        saved = read_checkpoint(checkpoint)
        return FirstNetwork(cfg, build_trained_model(cfg, saved["state_dict"], checkpoint), saved["meta"])
    cfg = bayesian_config(given, variant, marginal)
    cfg.model.keep_labels = keep_labels
    model, saved, stock_head = build_model(cfg), read_checkpoint(str(checkpoint)), given.model.decode_head
    _load_stock_weights(
        model, bayesian_weights(saved["state_dict"], stock_head, model.decode_head), str(checkpoint)
    )
    return FirstNetwork(cfg, model, saved["meta"], stock_head)
