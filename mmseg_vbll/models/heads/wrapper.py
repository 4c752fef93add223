"""A Bayesian last layer on any stock decode head. The stock parameters keep their names."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, cast

import torch
from mmseg.models.decode_heads.cascade_decode_head import BaseCascadeDecodeHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.models.decode_heads.knet_head import IterativeDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.heads.bayesian import BayesianHead

_ADVICE = "Use a head that ends in conv_seg, such as FCNHead, UPerHead or SegformerHead."


@functools.cache
def _mixed_class(wrapper: Any, stock: Any) -> type:
    return type(wrapper)(wrapper.__name__, (wrapper, stock), dict(_stock=stock, __module__=wrapper.__module__))


@MODELS.register_module()
class VBLLWrapperHead(BayesianHead):
    """Makes a stock head Bayesian, if that head's output is the output of its `conv_seg`.

    An instance is also one of the stock class. Holding the stock head as a child would rename its parameters.

    Args:
        head_type: the stock head's registered name.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **kwargs: the arguments of the stock head and of every Bayesian head.
    """

    _stock: Any = None

    def __new__(cls, head_type: str | None = None, *args: Any, **kwargs: Any) -> "VBLLWrapperHead":
        if cls._stock is not None:
            return super().__new__(cls)
        stock = MODELS.get(head_type) if isinstance(head_type, str) else None
        if not isinstance(stock, type) or issubclass(stock, BayesianHead):
            raise ConfigError(f"head_type={head_type!r} is no stock decode head. Give a name such as 'FCNHead'.")
        if not issubclass(stock, BaseDecodeHead) or issubclass(stock, BaseCascadeDecodeHead | IterativeDecodeHead):
            raise ConfigError(f"{head_type} does not turn the backbone's features into logits alone. {_ADVICE}")
        return super().__new__(_mixed_class(cast(Any, cls), cast(Any, stock)))

    def __init__(self, head_type: str, variant: str = "het-vbll", **kwargs: Any) -> None:
        self.head_type, self.variant = head_type, variant
        super().__init__(**kwargs)
        layer = getattr(self, "conv_seg", None)
        if (
            not isinstance(layer, nn.Conv2d)
            or layer.weight.shape[1:] != (self.channels, 1, 1)
            or layer.bias is None
        ):
            raise ConfigError(f"{head_type} has no 1×1 conv_seg on its {self.channels} channels. {_ADVICE}")

    def __reduce_ex__(self, protocol: Any) -> tuple:
        # pickle cannot find the mixed class by its name.
        wrapper: Any = type(self).__bases__[0]
        return wrapper.__new__, (wrapper, self.head_type), self.__getstate__()

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        """Run the stock head, and take what it gave its last layer. Every call is checked."""
        calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

        def record(module: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
            calls[module] = arguments[0], result

        with ExitStack() as hooks:
            for module in filter(None, (self.dropout, self.conv_seg)):
                hooks.enter_context(module.register_forward_hook(record))
            output = self._stock.forward(self, inputs)

        features, logits = calls.get(self.conv_seg, (None, None))
        if features is None or not (output is logits or _equal(output, logits)):
            when = " in training" if self.training else ""
            raise ConfigError(f"The output of {self.head_type}{when} is not that of its conv_seg. {_ADVICE}")
        undropped, dropped = calls.get(self.dropout, (features, features))
        return undropped if dropped is features else features

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        if (self._stock.loss, self._stock.loss_by_feat) != (BaseDecodeHead.loss, BaseDecodeHead.loss_by_feat):
            raise ConfigError(
                f"{self.head_type} has an objective of its own, which the bound would silently replace. "
                "Train the stock model, and then run `mmseg-vbll fit` on it."
            )
        return super().loss(inputs, batch_data_samples, train_cfg)


def _equal(output: Any, logits: Any) -> bool:
    return isinstance(output, Tensor) and torch.equal(output, logits)
