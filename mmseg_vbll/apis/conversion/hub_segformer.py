"""Load a `transformers` SegFormer from a folder or the hub, and translate its settings and weights to mmseg's."""

import json
import logging
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.compat.extras import require
from mmseg_vbll.errors import CheckpointError

_PROCESSOR_FILE = "preprocessor_config.json"
# SegformerImageProcessor's defaults.
_PROCESSOR = dict(
    do_resize=True,
    size=512,
    resample=2,
    do_rescale=True,
    rescale_factor=1 / 255,
    do_normalize=True,
    image_mean=[0.485, 0.456, 0.406],
    image_std=[0.229, 0.224, 0.225],
)
# In the order of Pillow's numbers for them.
_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_ACTIVATIONS = dict(gelu="GELU", relu="ReLU")
# Applied in turn. Where there are two names, they are those of transformers 4 and 5.
_RENAMES = (
    (r"^segformer\.encoder\.patch_embeddings\.(\d+)", r"segformer.stages.\1.patch_embeddings"),
    (r"^segformer\.encoder\.block\.(\d+)", r"segformer.stages.\1.blocks"),
    (r"^segformer\.encoder\.layer_norm\.(\d+)", r"segformer.stages.\1.layer_norm"),
    (r"^segformer\.stages", "backbone.layers"),
    (r"patch_embeddings\.proj", "0.projection"),
    (r"patch_embeddings\.layer_norm", "0.norm"),
    (r"blocks", "1"),
    (r"layer_norm_1|layernorm_before", "norm1"),
    (r"layer_norm_2|layernorm_after", "norm2"),
    (r"attention\.(?:self\.)?([qkv])(?:uery|ey|alue|_proj)\.", r"attn.attn.\1_"),
    (r"attention\.(output\.dense|o_proj)", "attn.attn.out_proj"),
    (r"attention\.(self\.sr|sequence_reduction\.sequence_reduction)", "attn.sr"),
    (r"attention\.(self|sequence_reduction)\.layer_norm", "attn.norm"),
    (r"mlp\.(dense1|fc1)", "ffn.layers.0"),
    (r"mlp\.dwconv\.dwconv", "ffn.layers.1"),
    (r"mlp\.(dense2|fc2)", "ffn.layers.4"),
    (r"layer_norm", "2"),
    (r"linear_(?:c|projections)\.(\d+)\.proj", r"convs.\1.conv"),
    (r"linear_fuse", "fusion_conv.conv"),
    (r"batch_norm", "fusion_conv.bn"),
    (r"classifier", "conv_seg"),
)


@dataclass(frozen=True)
class HubSegformer:
    """A SegFormer and the settings of its image processor.

    Attributes:
        network: a SegformerForSemanticSegmentation. Without `has_decoder`, its decoder is untrained.
        has_processor: whether the source says how to prepare images.
        mean: of RGB values from 0 to 255, as is `std`.
        resize: the pipeline step that resizes images as the processor does, if it does.
    """

    network: Any
    has_decoder: bool
    has_processor: bool
    mean: list[float]
    std: list[float]
    resize: dict[str, Any] | None


def _settings_folder(source: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(source).is_dir():
        return Path(source)
    if Path(source).exists():
        raise CheckpointError(f"{source} is a file. Give the folder that holds config.json and the weights.")
    try:
        return Path(snapshot_download(source, allow_patterns="*config.json"))
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{source} is not a folder, and could not be downloaded from the Hugging Face hub "
            f"({str(error).splitlines()[0]}). Check the name and the connection. "
            "A private model needs `hf auth login`."
        ) from error


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(
            f"{path} cannot be read ({error}). Give a folder that save_pretrained wrote."
        ) from error


def _load_network(source: str) -> tuple[Any, bool]:
    """Return the network, and whether the source had weights for its decoder."""
    from safetensors import SafetensorError
    from transformers import SegformerForSemanticSegmentation

    # transformers would advise training an encoder's missing decoder, and only log other gaps.
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        network, report = SegformerForSemanticSegmentation.from_pretrained(
            source, reshape_last_stage=True, weights_only=True, output_loading_info=True
        )
    except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError, SafetensorError) as error:
        raise CheckpointError(
            f"The weights of {source} are missing or damaged, do not fit its config.json, or hold more than "
            f"tensors ({type(error).__name__}). Download or save the model again."
        ) from error
    finally:
        logger.setLevel(level)
    missing = set(report["missing_keys"])
    decoder = {name for name, _ in network.named_parameters() if name.startswith("decode_head.")}
    has_decoder = not decoder <= missing
    mismatched = [name for name in missing if has_decoder or not name.startswith("decode_head.")]
    mismatched += [name for name in report["unexpected_keys"] if not name.startswith("classifier.")]
    if mismatched:
        raise CheckpointError(
            f"The weights of {source} do not fit its config.json: {len(mismatched)} entries are missing or extra, "
            f"such as {min(mismatched)}. Give a SegFormer that transformers' own classes saved."
        )
    return network.float().eval(), has_decoder


def _normalisation(processor: dict[str, Any]) -> tuple[list[float], list[float]]:
    scale = processor["rescale_factor"] if processor["do_rescale"] else 1
    pair = (processor["image_mean"], processor["image_std"]) if processor["do_normalize"] else (0, 1)
    mean, std = (torch.tensor(values, dtype=torch.float64).expand(3) / scale for values in pair)
    return mean.round(decimals=8).tolist(), std.round(decimals=8).tolist()


def _resize_step(processor: dict[str, Any]) -> dict[str, Any] | None:
    if not processor["do_resize"]:
        return None
    # Early versions of transformers wrote one number for a square.
    size = processor["size"]
    size = dict(height=size, width=size) if isinstance(size, int) else size
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else size
    # Pillow smooths an image as it shrinks it, as the processor does. OpenCV does not.
    return dict(
        type="Resize",
        scale=(int(width), int(height)),
        keep_ratio=False,
        backend="pillow",
        interpolation=_INTERPOLATIONS[processor["resample"]],
    )


def _processor_settings(source: str, folder: Path, preprocessor: str | None) -> tuple[object, dict[str, Any]]:
    """Return the file that says how to prepare images, and its contents."""
    if preprocessor == "default":
        return preprocessor, {}
    if preprocessor and Path(preprocessor).is_file():
        return preprocessor, _read_settings(Path(preprocessor))
    path = (_settings_folder(preprocessor) if preprocessor else folder) / _PROCESSOR_FILE
    if not path.exists():
        raise CheckpointError(
            f"{preprocessor or source} has no {_PROCESSOR_FILE}, so the size and the normalisation of its images "
            "are unknown. Give --preprocessor the file, folder or hub name of the processor that it was trained "
            "with, or `default` for 512×512 pixels with ImageNet's mean and standard deviation."
        )
    return path, _read_settings(path)


def load_segformer(source: str, preprocessor: str | None) -> HubSegformer:
    require("`mmseg-vbll convert`", "transformers")
    folder = _settings_folder(source)
    kind = _read_settings(folder / "config.json").get("model_type")
    if kind != "segformer":
        raise CheckpointError(f"{source} has model_type={kind!r}. Give a SegFormer or its MiT encoder.")
    path, saved = _processor_settings(source, folder, preprocessor)
    if not saved.keys() & _PROCESSOR.keys() and preprocessor != "default":
        raise CheckpointError(f"{path} holds no settings of an image processor. Give others with --preprocessor.")
    processor = _PROCESSOR | {name: value for name, value in saved.items() if value is not None}
    try:
        (mean, std), resize = _normalisation(processor), _resize_step(processor)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(
            f"{path} is not a SegformerImageProcessor's ({error!r}). "
            "It needs a `size` with a height and a width, and a mean and a standard deviation for three channels."
        ) from error
    network, has_decoder = _load_network(source)
    return HubSegformer(network, has_decoder, (folder / _PROCESSOR_FILE).exists(), mean, std, resize)


def backbone_settings(network: Any, source: str) -> dict[str, Any]:
    """Return the MixVisionTransformer that equals the network's encoder, or refuse if there is none."""
    config = network.config
    width, heads = config.hidden_sizes[0] // config.num_attention_heads[0], list(config.num_attention_heads)
    requirements = {
        "num_channels": (config.num_channels == 3, "3"),
        "hidden_sizes": (list(config.hidden_sizes) == [width * n for n in heads], "one width for every head"),
        "mlp_ratios": (set(config.mlp_ratios) == {int(config.mlp_ratios[0])}, "one whole number for all stages"),
        "hidden_act": (config.hidden_act in _ACTIVATIONS, " or ".join(_ACTIVATIONS)),
    }
    for name, (met, requirement) in requirements.items():
        if not met:
            raise CheckpointError(
                f"{source} has {name}={getattr(config, name)}, and the converted encoder needs {requirement}. "
                "Give a SegFormer with a standard encoder, such as MiT-B0 to B5."
            )
    # The layers' own value, since transformers ignores `layer_norm_eps`.
    eps = next(module.eps for module in network.modules() if isinstance(module, torch.nn.LayerNorm))
    return dict(
        type="MixVisionTransformer",
        embed_dims=width,
        num_stages=len(heads),
        out_indices=tuple(range(len(heads))),
        num_heads=heads,
        num_layers=list(config.depths),
        patch_sizes=list(config.patch_sizes),
        strides=list(config.strides),
        sr_ratios=list(config.sr_ratios),
        mlp_ratio=int(config.mlp_ratios[0]),
        act_cfg=dict(type=_ACTIVATIONS[config.hidden_act]),
        norm_cfg=dict(type="LN", eps=eps),
        drop_rate=config.hidden_dropout_prob,
        attn_drop_rate=config.attention_probs_dropout_prob,
        drop_path_rate=config.drop_path_rate,
    )


def head_settings(network: Any, classes: int) -> dict[str, Any]:
    config = network.config
    return dict(
        type="LinearSegformerHead",
        in_channels=list(config.hidden_sizes),
        in_index=list(range(len(config.hidden_sizes))),
        channels=config.decoder_hidden_size,
        num_classes=classes,
        dropout_ratio=config.classifier_dropout_prob,
        norm_cfg=dict(type="SyncBN", requires_grad=True),
        align_corners=False,
        loss_decode=dict(type="CrossEntropyLoss", avg_non_ignore=True),
    )


def translated_weights(network: Any) -> dict[str, Tensor]:
    """Return the network's state dict with mmseg's names and shapes."""
    state = {}
    for name, values in network.state_dict().items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        # mmseg has 1×1 convolutions for these linear layers.
        state[name] = values[:, :, None, None] if values.ndim == 2 and ".attn." not in name else values
    for name in [name for name in state if ".q_" in name]:
        parts = [state.pop(name.replace(".q_", f".{part}_")) for part in "qkv"]
        state[name.replace(".q_", ".in_proj_")] = torch.cat(parts)
    # transformers fuses the coarsest level first, and mmseg the finest.
    fusion = "decode_head.fusion_conv.conv.weight"
    state[fusion] = torch.cat(state[fusion].split(network.config.decoder_hidden_size, dim=1)[::-1], dim=1)
    return state
