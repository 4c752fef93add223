"""Kept until tools/benchmarks/estimator_accuracy.py imports from logits."""

from mmseg_vbll.functional.logits import Noise

__all__ = ["Noise"]
