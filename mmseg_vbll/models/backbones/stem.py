"""Load weights that were trained on RGB into a backbone that takes another number of bands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def spread_over_bands(weight: Tensor, bands: int) -> Tensor:
    """From O×3×h×w to O×bands×h×w, as timm does it: the colours repeat, scaled to keep the response's size."""
    if bands == 1:
        return weight.sum(1, keepdim=True)
    return weight[:, [band % 3 for band in range(bands)]] * (3 / bands)


@contextmanager
def adapting_stem(backbone: nn.Module) -> Iterator[None]:
    """Adapt the first convolution's weights as they load. mmengine would leave it random, and only log that."""
    stem = next((module for module in backbone.modules() if isinstance(module, nn.Conv2d)), None)
    if stem is None or stem.in_channels == 3:
        yield
        return

    def adapt(module: nn.Conv2d, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if (weight := state.get(f"{prefix}weight")) is not None and weight.shape[1] == 3:
            state[f"{prefix}weight"] = spread_over_bands(weight, module.in_channels)

    with stem.register_load_state_dict_pre_hook(adapt):
        yield
