"""Turn a SegFormer in the format of `transformers` into an mmseg config and checkpoint."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from torch import Tensor

from mmseg_vbll.apis.conversion.borrowed_data import check_same_classes, dataset_classes, remove_model, resize_as
from mmseg_vbll.apis.conversion.hub_segformer import HubSegformer, load_segformer
from mmseg_vbll.apis.conversion.translation import backbone_settings, head_settings, translated_weights
from mmseg_vbll.compat.configs import import_plugin
from mmseg_vbll.errors import CheckpointError, ConfigError
from mmseg_vbll.fitting.bayesian_config import with_logit_for_each_class
from mmseg_vbll.inference.class_names import default_palette
from mmseg_vbll.inference.model_folder import ModelFolder
from mmseg_vbll.inference.reading import build_model, read_config

# Relative to the largest output, or absolute if that is under 1.
_TOLERANCE = 1e-4


@dataclass(frozen=True)
class ConvertResult:
    """What `convert` wrote.

    Attributes:
        config: the plain model's config.
        checkpoint: its weights.
        has_decoder: False if the source is an encoder alone.
        has_processor: False if the source does not say how to prepare images, so that `preprocessor` did.
        difference: the largest difference from transformers' logits, or encoder features, on a test image.
    """

    config: Path
    checkpoint: Path
    has_decoder: bool
    has_processor: bool
    difference: float


def _own_classes(network: Any, source: str) -> dict[str, Any]:
    labels = network.config.id2label
    if sorted(labels) != list(range(len(labels))):
        raise CheckpointError(
            f"The id2label of {source} does not count from 0 to {len(labels) - 1}, as its logits do. "
            "Correct it in config.json."
        )
    names = [str(labels[index]) for index in range(len(labels))]
    # One logit is that of a foreground class.
    own: dict[str, Any] = (
        dict(classes=["background", *names], background=0) if len(names) == 1 else dict(classes=names)
    )
    return own | dict(palette=default_palette(own["classes"]))


def _config(hub: HubSegformer, source: str, classes: int, data: Config | None, keep_pipelines: bool) -> Config:
    """Build the config. It has a decode head even if the source has none."""
    preprocessor = dict(type="SegDataPreProcessor", bgr_to_rgb=True, mean=hub.mean, std=hub.std)
    backbone, head = backbone_settings(hub.network, source), head_settings(hub.network, classes)
    model: dict[str, Any] = dict(type="EncoderDecoder", backbone=backbone, decode_head=head, train_cfg={})
    steps = [dict(type="LoadImageFromFile"), dict(type="PackSegInputs")]
    cfg = Config(copy.deepcopy(data.to_dict()) if data else dict(default_scope="mmseg", test_pipeline=steps))
    theirs = cfg.get("model") or {}
    remove_model(cfg)
    padding = theirs.get("data_preprocessor") or {}
    head["ignore_index"] = theirs.get("decode_head", {}).get("ignore_index", 255)
    preprocessor["seg_pad_val"] = padding.get("seg_pad_val", head["ignore_index"])

    # An encoder's size is that of its pretraining, which says nothing about the data.
    if hub.resize and hub.has_decoder and not keep_pipelines:
        resize_as(cfg, hub.resize)
        preprocessor["size"], model["test_cfg"] = hub.resize["scale"][::-1], dict(mode="whole")
    else:
        preprocessor |= {name: padding[name] for name in ("size", "size_divisor", "test_cfg") if name in padding}
        model["test_cfg"] = theirs.get("test_cfg") or dict(mode="whole")
    cfg.model = dict(model, data_preprocessor=preprocessor)
    import_plugin(cfg)
    return cfg


@torch.no_grad()
def _difference(hub: HubSegformer, cfg: Config, state: dict[str, Tensor], source: str) -> float:
    """Run both networks on one image, and refuse a translation that computes something else."""
    model = build_model(copy.deepcopy(cfg))
    images = torch.randn(1, 3, 96, 136, generator=torch.Generator().manual_seed(0))
    advice = "Report it, with your version of transformers."
    try:
        model.load_state_dict(state if hub.has_decoder else model.state_dict() | state)
    except RuntimeError as error:
        raise CheckpointError(f"The weights of {source} could not be translated ({error}). {advice}") from error
    if hub.has_decoder:
        ours, theirs = model(images), hub.network(images).logits
        ours = ours.diff(dim=1) if theirs.shape[1] == 1 else ours
    else:
        ours, theirs = model.backbone(images)[-1], hub.network.segformer(images).last_hidden_state
    if not theirs.isfinite().all():
        raise CheckpointError(f"{source} gives NaN or infinity. Give a checkpoint from before training diverged.")
    difference = float((ours - theirs).abs().max())
    if not difference <= _TOLERANCE * max(1, float(theirs.abs().max())):
        raise CheckpointError(f"Once converted, {source} differs from the original by {difference:.1e}. {advice}")
    return difference


def convert(
    source: str | Path,
    out_dir: str | Path,
    *,
    data: str | Path | None = None,
    keep_pipelines: bool = False,
    overwrite: bool = False,
    preprocessor: str | Path | None = None,
) -> ConvertResult:
    """Write `config.py` and `model.pth` to `out_dir`, after checking that they give the source's outputs.

    Args:
        source: a name on the Hugging Face hub, or a folder that `save_pretrained` wrote.
        out_dir: where to write.
        data: a config whose datasets and schedule to take, which `fit` and `train` need.
        keep_pipelines: resize, crop and slide windows as `data` does, and not as the source's processor.
        overwrite: replace an earlier conversion in `out_dir`.
        preprocessor: the file, folder or hub name that says how to prepare images, in place of the source's.
            'default' takes transformers' defaults.
    """
    source, folder = str(source), ModelFolder(out_dir, "convert")
    if keep_pipelines and data is None:
        raise ConfigError("--keep-pipelines keeps those of another config. Name it with --data.")
    with folder.claim(overwrite):
        borrowed = None if data is None else read_config(data)
        classes = None if borrowed is None else dataset_classes(borrowed)
        hub = load_segformer(source, str(preprocessor) if preprocessor else None)
        state = translated_weights(hub.network)
        if hub.has_decoder:
            own = _own_classes(hub.network, source)
            classes = classes or own
            check_same_classes(own["classes"], classes["classes"], source, str(data))
            state = with_logit_for_each_class(
                state, dict(out_channels=hub.network.config.num_labels, threshold=0.5)
            )
        else:
            state = {name: values for name, values in state.items() if name.startswith("backbone.")}

        cfg = _config(hub, source, len(classes["classes"]) if classes else 2, borrowed, keep_pipelines)
        difference = _difference(hub, cfg, state, source)
        if classes is None:
            del cfg.model["decode_head"]
        folder.save(cfg, dict(meta=dict(dataset_meta=classes) if classes else {}, state_dict=state))
    return ConvertResult(folder.config, folder.checkpoint, hub.has_decoder, hub.has_processor, difference)
