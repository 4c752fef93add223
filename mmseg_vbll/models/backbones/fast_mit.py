"""MixVisionTransformer's forward pass, faster, on the stock module's own parameters.

Attention is fused, and never forms its weights. Tokens stay N×H×W×C, which is a convolution's channels-last
layout too, so nothing is transposed on the way.
"""

import math
from typing import Any

import torch
from mmseg.models.backbones.mit import MixVisionTransformer, TransformerEncoderLayer
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

# A CPU predicts in bands of this many hidden features, which stay in its cache, and of at least this many rows.
_BAND_FEATURES, _BAND_ROWS = 2**20, 16


def is_stock_mit(backbone: Any) -> bool:
    """Return whether `mit_features` applies. A subclass or an edited block may compute something else."""
    return type(backbone) is MixVisionTransformer and all(
        type(block) is TransformerEncoderLayer and isinstance(block.norm1, nn.LayerNorm)
        for _, blocks, _ in backbone.layers
        for block in blocks
    )


def _convolve(conv: nn.Module, tokens: Tensor) -> Tensor:
    return conv(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def _pointwise(conv: Any, tokens: Tensor) -> Tensor:
    """A 1×1 convolution. On a CPU, a matrix product has the faster backward pass."""
    if conv.training and tokens.is_cpu:
        return linear(tokens, conv.weight.flatten(1), conv.bias)
    return _convolve(conv, tokens)


def _attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    """Attend with N×heads×L×C tensors.

    A CPU's backward pass gives each head of each image to one thread, so the queries are split to use them all.
    """
    parts = 1
    if query.requires_grad and query.is_cpu and not torch.compiler.is_compiling():
        count, heads, length, _ = query.shape
        parts = math.gcd(length, torch.get_num_threads() // math.gcd(count * heads, torch.get_num_threads()))
    if parts == 1:
        return scaled_dot_product_attention(query, key, value, dropout_p=dropout)
    key, value = (each.repeat_interleave(parts, dim=1) for each in (key, value))
    split_query = query.unflatten(2, (parts, -1)).flatten(1, 2)
    return scaled_dot_product_attention(split_query, key, value, dropout_p=dropout).reshape(query.shape)


def _attend(layer: Any, tokens: Tensor) -> Tensor:
    attention, width = layer.attn, tokens.shape[3]
    context = layer.norm(_convolve(layer.sr, tokens)) if layer.sr_ratio > 1 else tokens
    weight, bias = attention.in_proj_weight, attention.in_proj_bias
    query = linear(tokens, weight[:width], None if bias is None else bias[:width])
    key, value = linear(context, weight[width:], None if bias is None else bias[width:]).chunk(2, dim=3)
    query, key, value = (
        part.flatten(1, 2).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for part in (query, key, value)
    )
    mixed = _attention(query, key, value, attention.dropout * layer.training)
    return layer.dropout_layer(layer.proj_drop(attention.out_proj(mixed.transpose(1, 2).reshape(tokens.shape))))


def _feed_forward(layer: Any, tokens: Tensor) -> Tensor:
    widen, spatial, activate, drop, narrow, _ = layer.layers

    def forward(rows: Tensor) -> Tensor:
        return drop(_pointwise(narrow, drop(activate(_convolve(spatial, _pointwise(widen, rows))))))

    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not tokens.is_cpu:
        return layer.dropout_layer(forward(tokens))
    count, height, width, _ = tokens.shape
    step, bands = max(_BAND_ROWS, _BAND_FEATURES // (count * width * widen.out_channels)), []
    for top in range(0, height, step):
        # The 3×3 convolution reads a row above the band, and one below.
        above = min(top, 1)
        bands.append(forward(tokens[:, top - above : top + step + 1])[:, above : above + step])
    return layer.dropout_layer(torch.cat(bands, dim=1))


def _block(block: Any, tokens: Tensor) -> Tensor:
    tokens = tokens + _attend(block.attn, block.norm1(tokens))
    return tokens + _feed_forward(block.ffn, block.norm2(tokens))


def mit_features(backbone: MixVisionTransformer, images: Tensor) -> list[Tensor]:
    """Return what `backbone(images)` does."""
    tokens, levels = images.permute(0, 2, 3, 1).contiguous(), []
    for index, (embed, blocks, norm) in enumerate(backbone.layers):
        tokens = embed.norm(_convolve(embed.projection, tokens))
        for block in blocks:
            saves_memory = block.with_cp and tokens.requires_grad
            tokens = (
                checkpoint(_block, block, tokens, use_reentrant=False) if saves_memory else _block(block, tokens)
            )
        tokens = norm(tokens)
        if index in backbone.out_indices:
            levels.append(tokens.permute(0, 3, 1, 2))
    return levels
