"""The settings and weights of a `transformers` SegFormer, under mmseg's names."""

import re
from typing import Any

import torch
from torch import Tensor

from mmseg_vbll.errors import CheckpointError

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


def backbone_settings(network: Any, source: str) -> dict[str, Any]:
    config = network.config
    width, heads = config.hidden_sizes[0] // config.num_attention_heads[0], list(config.num_attention_heads)
    demands = {
        "num_channels": (config.num_channels == 3, "3"),
        "hidden_sizes": (list(config.hidden_sizes) == [width * n for n in heads], "one width for every head"),
        "mlp_ratios": (set(config.mlp_ratios) == {int(config.mlp_ratios[0])}, "one whole number for all stages"),
        "hidden_act": (config.hidden_act in _ACTIVATIONS, " or ".join(_ACTIVATIONS)),
    }
    for name, (met, demand) in demands.items():
        if not met:
            raise CheckpointError(
                f"{source} has {name}={getattr(config, name)}, and the converted encoder needs {demand}. "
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
