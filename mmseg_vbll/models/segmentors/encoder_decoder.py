"""The segmentor that turns a Bayesian head's logit distribution into labels and entropy maps."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from mmengine.logging import MessageHub
from mmseg.registry import MODELS
from mmseg.structures import SegDataSample
from mmseg.utils import add_prefix
from torch import Tensor, nn

from mmseg_vbll.errors import ConfigError
from mmseg_vbll.functional import AnalyticEstimator, LogitDistribution, MonteCarloEstimator, Prediction, predict
from mmseg_vbll.functional.cell_summary import CellSummary, summarise
from mmseg_vbll.functional.prediction import Estimator
from mmseg_vbll.maps import MAPS
from mmseg_vbll.models.blocks import Coarse, Tensors
from mmseg_vbll.models.checkpoint_checks import (
    check_can_freeze,
)
from mmseg_vbll.models.heads.bayesian import BayesianHead
from mmseg_vbll.models.kernel_check import can_run_kernels
from mmseg_vbll.models.scorers import (
    PATCH_VARIANCE,
    FamiliarityScorer,
    Maps,
    NoveltyScorer,
    Scorer,
    UnknownScorer,
    build_scorer_for,
)
from mmseg_vbll.models.segmentors import fused
from mmseg_vbll.models.segmentors.base import CheckedModel
from mmseg_vbll.models.segmentors.coarse_outputs import Logits, coarse_outputs
from mmseg_vbll.models.windows import WindowPlan

#: The maps that a Prediction has, without any scorer.
PREDICTION_MAPS = ("total", "aleatoric", "epistemic", "confidence")
#: One network's logits, and its scorers' maps so far, at the same pixels.
NetworkOutputs = tuple[Logits, Maps]
# Summarising the cells saves little on an image of up to this many pixels, or with fewer pixels for each cell.
_SMALL_IMAGE, _PIXELS_PER_CELL = 2**16, 3
_ESTIMATORS = {estimator.__name__: estimator for estimator in (AnalyticEstimator, MonteCarloEstimator)}


def _build_estimator(type: str = "AnalyticEstimator", **settings: Any) -> Estimator:
    if type not in _ESTIMATORS:
        raise ConfigError(f"estimator type {type!r} is unknown. Choose {' or '.join(_ESTIMATORS)}.")
    return _ESTIMATORS[type](**settings)


@MODELS.register_module()
class UncertaintyEncoderDecoder(CheckedModel):
    """EncoderDecoder for a Bayesian decode head.

    Args:
        estimator: `dict(type='AnalyticEstimator')`, the default, or `dict(type='MonteCarloEstimator', …)`.
        freeze_features: train the last layer alone. BatchNorm statistics stay as they are, too.
        head_warmup_iters: do so for this many first steps, and then train everything.
        keep_labels: predict the class with the largest mean logit, as a plain model does.
        scorers: the settings of scorers whose maps to add, such as `dict(type='MaxLogitScorer')`.
        every_pixel: run the estimator on each pixel of a large image too, and not on the feature map. Slower.
        **kwargs: the arguments of CheckedModel and EncoderDecoder.
    """

    def __init__(
        self,
        estimator: Mapping[str, Any] | None = None,
        freeze_features: bool = False,
        head_warmup_iters: int = 0,
        keep_labels: bool = False,
        scorers: Sequence[Mapping[str, Any]] = (),
        every_pixel: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.decode_head, BayesianHead):
            raise ConfigError(
                f"UncertaintyEncoderDecoder needs a Bayesian decode head, not {type(self.decode_head).__name__}. "
                "Use one such as HetVBLLSegformerHead or VBLLWrapperHead."
            )
        # Padding that the head does not ignore would be a label beyond its classes, or a wrong one.
        self.data_preprocessor.seg_pad_val = self.decode_head.ignore_index
        self.estimator = _build_estimator(**(estimator or {}))
        self.keep_labels, self.every_pixel = keep_labels, every_pixel
        self.freeze_features, self.head_warmup_iters = freeze_features, head_warmup_iters
        built = [
            NoveltyScorer(),
            *(MODELS.build(dict(settings)) for settings in scorers),
            UnknownScorer(),
            FamiliarityScorer(),
        ]
        # By name, so that a checkpoint's entries do not depend on the order in the config.
        self.scorers = nn.ModuleDict({type(scorer).__name__: scorer for scorer in built})
        if len(self.scorers) < len(built):
            raise ConfigError(
                "`scorers` names a class twice, or NoveltyScorer or UnknownScorer. Remove the repeat."
            )

    @property
    def unknown_scorer(self) -> UnknownScorer:
        return cast(UnknownScorer, self.scorers["UnknownScorer"])

    @property
    def familiarity_scorer(self) -> FamiliarityScorer:
        return cast(FamiliarityScorer, self.scorers["FamiliarityScorer"])

    def add_maps(self, names: Iterable[str]) -> None:
        """Add the scorers that give these maps, unless the model has them."""
        for name in names:
            if name not in (*PREDICTION_MAPS, *self.map_names()):
                scorer = build_scorer_for(name).to(self.decode_head.conv_seg.weight.device).eval()
                if not scorer.is_ready(self.decode_head):
                    raise ConfigError(
                        f"This model has no `{name}` map yet. For `novelty` or `unknown`, run `mmseg-vbll fit`."
                    )
                self.scorers[type(scorer).__name__] = scorer

    def ready_scorers(self) -> list[Scorer]:
        return [s for s in self.scorers.values() if isinstance(s, Scorer) and s.is_ready(self.decode_head)]

    def map_names(self) -> list[str]:
        """The maps that `predict` gives, in the order of `MAPS`."""
        scored = [spec.name for scorer in self.ready_scorers() for spec in scorer.maps]
        return [name for name in MAPS if name in (*PREDICTION_MAPS, *scored)]

    def loss(self, inputs: Tensor, data_samples: list[SegDataSample]) -> dict[str, Tensor]:
        if self.freeze_features:
            check_can_freeze(self._mismatched)
        self._begin_training_step()
        step = MessageHub.get_current_instance().get_info("iter", 0)
        if not self.freeze_features and step >= self.head_warmup_iters:
            return super().loss(inputs, data_samples)
        # Parameters without a gradient are skipped by the optimiser, weight decay included.
        was_training = self.training
        self.eval()
        with torch.no_grad():
            levels = self.extract_feat(inputs)
            features = self.decode_head.features(levels)
        self.train(was_training)
        return add_prefix(self.decode_head.loss_by_features(features, data_samples, levels), "decode")

    def pool(self, outputs: Sequence[NetworkOutputs], estimator: Estimator) -> Prediction:
        """The raw posterior's prediction, from each network's outputs at the same pixels."""
        (first, _), *others = outputs
        opinions = [predict_logits(logits, estimator) for logits, _ in others]
        return self.mix(predict_logits(first, estimator, self.keep_labels), *opinions)

    def mix(self, *predictions: Prediction) -> Prediction:
        """Combine the predictions of `networks`."""
        return predictions[0]

    def with_width(self, prediction: Prediction, maps: Maps) -> Prediction:
        epistemic, aleatoric = self._split(prediction.epistemic, prediction.aleatoric, maps.get(PATCH_VARIANCE))
        return replace(prediction, epistemic=epistemic, aleatoric=aleatoric)

    def predict_pixels(
        self, outputs: Sequence[NetworkOutputs], scorers: Sequence[Scorer], estimator: Estimator
    ) -> tuple[Prediction, Maps]:
        """The prediction, and the maps of `map_names`. The scorers get the first network's logits."""
        return self.score(self.pool(outputs, estimator), outputs, scorers)

    def score(
        self, raw: Prediction, outputs: Sequence[NetworkOutputs], scorers: Sequence[Scorer]
    ) -> tuple[Prediction, Maps]:
        """What `predict_pixels` adds to the result of `pool`: the width, and the scorers' maps."""
        logits, maps = outputs[0][0], merge_maps(outputs)
        prediction = self.with_width(raw, maps)
        for scorer in scorers:
            maps = maps | scorer.score_pixels(cast(LogitDistribution, logits), prediction, maps)
        scored = {spec.name: maps[spec.name] for scorer in scorers for spec in scorer.maps}
        return prediction, prediction_maps(prediction) | scored

    def _running_estimator(self) -> Estimator:
        # On CUDA the kernels do this work, and torch only checks them.
        compiles = self.compiled and not self.decode_head.conv_seg.weight.is_cuda
        is_analytic = isinstance(self.estimator, AnalyticEstimator)
        return AnalyticEstimator(compiled=True) if compiles and is_analytic else self.estimator

    def _summarises(self, plan: WindowPlan, cells: int) -> bool:
        """Whether to run the estimator on the feature map, which is `cells` wide, and not on every pixel."""
        return (
            isinstance(self.estimator, AnalyticEstimator)
            and not self.every_pixel
            and math.prod(plan.size) > _SMALL_IMAGE
            and plan.pixels_per_cell(cells) >= _PIXELS_PER_CELL
            and all(scorer.mean_only for network in self.networks() for scorer in network.ready_scorers())
        )

    def coarse(self, windows: Tensor, network: "UncertaintyEncoderDecoder", plan: WindowPlan) -> Coarse:
        def reduce(logits: LogitDistribution) -> Logits:
            if not self._summarises(plan, logits.mean.shape[3]):
                return logits
            return fused.summarise(logits) if plan.fused else summarise(logits, self._running_estimator())

        with self._autocast(windows):
            levels = self._extract_for_prediction(network, windows)
            stack, channels = coarse_outputs(
                network.decode_head, network.ready_scorers(), levels, reduce, plan.fused
            )
        return stack, (lambda tile: (tile, channels)) if plan.fused else channels.split

    def pixels(self, outputs: Sequence[NetworkOutputs]) -> Tensors:
        prediction, maps = self.predict_pixels(outputs, self.ready_scorers(), self._running_estimator())
        return maps | dict(labels=prediction.labels, logits=prediction.log_probs[0])

    def kernel_setting(self, plan: WindowPlan) -> tuple[Any, ...] | None:
        if not (
            isinstance(self.estimator, AnalyticEstimator) and can_run_kernels(self.decode_head.conv_seg.weight)
        ):
            return None
        networks = ((net.decode_head.variant, *map(type, net.ready_scorers())) for net in self.networks())
        # The feature map's stride is not known until the network has run.
        summarises = tuple(self._summarises(plan, plan.columns.extent // 2**level or 1) for level in range(6))
        return type(self), self.num_classes, self.keep_labels, self.has_width, summarises, *networks

    kernel_gives_all_maps = fused.kernel_gives_all_maps
    fused_pixels = fused.fused_pixels


def predict_logits(logits: Logits, estimator: Estimator, keep_labels: bool = False) -> Prediction:
    """`predict`, for a distribution or for its summary."""
    if isinstance(logits, CellSummary):
        return logits.predict(
            keep_labels, compiled=isinstance(estimator, AnalyticEstimator) and estimator.compiled
        )
    return predict(logits, estimator, keep_labels)


def merge_maps(outputs: Sequence[NetworkOutputs]) -> Maps:
    """Every network's maps. Where two have the same name, the first network's is kept."""
    return {name: values for _, maps in reversed(outputs) for name, values in maps.items()}


def prediction_maps(prediction: Prediction) -> Maps:
    return {name: getattr(prediction, name) for name in PREDICTION_MAPS}
