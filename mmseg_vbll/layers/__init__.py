"""The Bayesian last layers and their bounds. They depend only on torch."""

from mmseg_vbll.layers.bounds import JensenBound, KnowlesMinkaBound, MarginalBound, SemiMonteCarloBound
from mmseg_vbll.layers.last_layers import VBLLClassifier, VBLLRegressor

__all__ = [
    "JensenBound",
    "KnowlesMinkaBound",
    "MarginalBound",
    "SemiMonteCarloBound",
    "VBLLClassifier",
    "VBLLRegressor",
]
