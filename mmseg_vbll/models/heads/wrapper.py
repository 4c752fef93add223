"""Give a stock decode head a Bayesian last layer: in place of its `conv_seg`, or after a head that has none."""

import copy
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, cast

import torch
from mmengine.model import ModuleList
from mmseg.models.decode_heads import IterativeDecodeHead, SegmenterMaskTransformerHead
from mmseg.models.decode_heads.cascade_decode_head import BaseCascadeDecodeHead
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from torch import Tensor, nn
from torch.nn.functional import interpolate

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.models.heads.bayesian import BayesianHead

_ADVICE = "Use a head that ends in conv_seg, such as UPerHead, or for K-Net and Segmenter use VBLLAddedLayerHead."


@contextmanager
def recording_calls(*modules: nn.Module | None) -> Iterator[dict[nn.Module, tuple[Tensor, Tensor]]]:
    """Record the first argument and the result of each module's latest call."""
    calls: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], result: Tensor) -> None:
        calls[module] = arguments[0], result

    with ExitStack() as hooks:
        for module in filter(None, modules):
            hooks.enter_context(module.register_forward_hook(record))
        yield calls


def check_can_replace_loss(stock: Any) -> None:
    """Refuse to train a class of head whose objective is more than a loss on its logits."""
    if (stock.loss, stock.loss_by_feat) != (BaseDecodeHead.loss, BaseDecodeHead.loss_by_feat):
        raise ConfigError(
            f"{stock.__name__} has a training objective of its own, which the bound would silently replace. Train "
            "the stock model and run `mmseg-vbll fit` on it, or set model.freeze_features=True."
        )


@functools.cache
def _mixed_class(wrapper: Any, stock: Any) -> type:
    return type(wrapper)(wrapper.__name__, (wrapper, stock), dict(_stock=stock, __module__=wrapper.__module__))


@MODELS.register_module()
class VBLLWrapperHead(BayesianHead):
    """Makes a stock head Bayesian, if its logits at test time are the output of its `conv_seg`.

    The instance's class inherits from the stock class, since a child module would rename the parameters.

    Args:
        head_type: the stock head's registered name.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        earlier_stages: for the last head of a cascade, such as OCRHead, the settings of the heads before it.
        **kwargs: the arguments of the stock head and of every Bayesian head.
    """

    _stock: Any = None

    def __new__(cls, head_type: str | None = None, *args: Any, **kwargs: Any) -> "VBLLWrapperHead":
        if cls._stock is not None:
            return super().__new__(cls)
        stock = MODELS.get(head_type) if isinstance(head_type, str) else None
        if not isinstance(stock, type) or issubclass(stock, BayesianHead):
            raise ConfigError(
                f"head_type={head_type!r} is not a stock decode head. Give a name such as 'FCNHead'."
            )
        if not issubclass(stock, BaseDecodeHead) or issubclass(stock, IterativeDecodeHead):
            raise ConfigError(f"{head_type} has no conv_seg, so no last layer to make Bayesian. {_ADVICE}")
        return super().__new__(_mixed_class(cast(Any, cls), cast(Any, stock)))

    def __init__(
        self, head_type: str, variant: str = "het-vbll", earlier_stages: Sequence[Mapping] = (), **kwargs: Any
    ) -> None:
        if isinstance(self, BaseCascadeDecodeHead) != bool(earlier_stages):
            raise ConfigError(
                f"{head_type} is given {len(earlier_stages)} earlier_stages. List the heads before it if it "
                "refines their logits, as OCRHead does, and otherwise leave earlier_stages out."
            )
        self.head_type, self.variant = head_type, variant
        super().__init__(**kwargs)
        self.earlier_stages = ModuleList(MODELS.build(stage) for stage in earlier_stages)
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
        """Run the stock head and return the input of `conv_seg`, after checking that its output is the logits."""
        arguments: tuple[Any, ...] = (inputs,)
        for stage in self.earlier_stages:
            arguments = inputs, stage(*arguments)
        with recording_calls(self.dropout, self.conv_seg) as calls:
            output = self._stock.forward(self, *arguments)
        if isinstance(output, tuple | list):
            output = self._test_time_output(output, arguments)

        features, logits = calls.get(self.conv_seg, (None, None))
        if features is None or not _same_values(output, logits):
            when = " in training" if self.training else ""
            raise ConfigError(f"The output of {self.head_type}{when} is not that of its conv_seg. {_ADVICE}")
        undropped, dropped = calls.get(self.dropout, (features, features))
        return undropped if dropped is features else features

    def _test_time_output(self, outputs: Sequence[Any], arguments: tuple[Any, ...]) -> Any:
        """The output that the stock head's `predict` chooses, or None if it does more than choose one."""
        stubs = dict(forward=lambda *_: outputs, predict_by_feat=lambda logits, *_: logits)
        try:
            return self._stock.predict(SimpleNamespace(**vars(self) | stubs), *arguments, [], None)
        except (AttributeError, TypeError, IndexError):
            return None

    # The stock `predict` may index the output of `forward`, which is now the logits alone.
    predict = BaseDecodeHead.predict

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        check_can_replace_loss(self._stock)
        return super().loss(inputs, batch_data_samples, train_cfg)


def _same_values(output: Any, logits: Any) -> bool:
    return output is logits or (isinstance(output, Tensor) and torch.equal(output, logits))


def needs_added_layer(head_class: Any) -> bool:
    """Whether this is the head of K-Net or of Segmenter."""
    return isinstance(head_class, type) and issubclass(
        head_class, IterativeDecodeHead | SegmenterMaskTransformerHead
    )


@MODELS.register_module()
class VBLLAddedLayerHead(BayesianHead):
    """Adds a Bayesian layer after the head of K-Net or Segmenter, which has no fixed last layer.

    Its features are the stock head's K logits, followed by the pixel embedding that the head compares with its
    class vectors. Its mean starts as the identity on the logits.

    Args:
        stock_head: that head's settings.
        variant: 'vbll', 't-vbll' or 'het-vbll'.
        **kwargs: the arguments of every Bayesian head. Channels and classes are taken from the stock head.
    """

    def __init__(self, stock_head: Mapping[str, Any], variant: str = "het-vbll", **kwargs: Any) -> None:
        if not needs_added_layer(MODELS.get(stock_head["type"])):
            raise ConfigError(
                f"VBLLAddedLayerHead is for K-Net and Segmenter, not {stock_head['type']}. Use VBLLWrapperHead."
            )
        # K-Net's constructor removes keys from its settings.
        stock = MODELS.build(copy.deepcopy(stock_head))
        is_knet = isinstance(stock, IterativeDecodeHead)
        first = stock.kernel_generate_head if is_knet else stock
        width = first.channels if is_knet else stock.patch_proj.in_features
        if kwargs.setdefault("num_classes", stock.num_classes) != stock.num_classes:
            raise ConfigError(
                f"num_classes={kwargs['num_classes']}, but stock_head has {stock.num_classes}. Make them agree."
            )
        self.variant = variant
        selects_several = first.input_transform == "multiple_select"
        super().__init__(
            in_channels=first.in_channels,
            in_index=first.in_index if selects_several else -1,
            input_transform="multiple_select" if selects_several else None,
            channels=stock.num_classes + width,
            dropout_ratio=0,
            init_cfg=None,
            **dict(ignore_index=stock.ignore_index, align_corners=stock.align_corners) | kwargs,
        )
        self.stock_head = stock
        nn.init.dirac_(self.conv_seg.weight)
        nn.init.zeros_(self.conv_seg.bias)

    def _transform_inputs(self, inputs: Sequence[Tensor]) -> Any:
        return getattr(self.stock_head, "kernel_generate_head", self.stock_head)._transform_inputs(inputs)

    def features(self, inputs: Sequence[Tensor]) -> Tensor:
        stock = self.stock_head
        is_knet = isinstance(stock, IterativeDecodeHead)
        reader = stock.kernel_update_head[-1] if is_knet else stock.patch_proj
        with recording_calls(reader) as calls:
            output = stock(inputs)
        # In training mode K-Net returns the logits of every stage.
        logits, embedding = output[-1] if isinstance(output, list) else output, calls[reader][0]
        if not is_knet:
            embedding = embedding.mT.unflatten(2, logits.shape[2:])
        elif embedding.shape[2:] != logits.shape[2:]:
            embedding = interpolate(embedding, logits.shape[2:], mode="bilinear", align_corners=False)
        return torch.cat([logits, embedding], dim=1)

    def loss(self, inputs: Sequence[Tensor], batch_data_samples: list[SegDataSample], train_cfg: Any) -> dict:
        check_can_replace_loss(type(self.stock_head))
        return super().loss(inputs, batch_data_samples, train_cfg)
