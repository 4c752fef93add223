"""The metric, registered with mmseg."""

from mmseg_vbll.evaluation.metric import UncertaintyMetric

__all__ = ["UncertaintyMetric"]
