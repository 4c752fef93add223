"""Stateless maths that depends only on torch.

Dimension letters: N rows or images, C feature channels, K classes, H×W or P pixels. Classes are always
dimension 1.
"""

from mmseg_vbll.functional.analytic import AnalyticEstimator
from mmseg_vbll.functional.bounds import (
    gaussian_kl,
    inverse_gamma_kl,
    jensen_bound,
    knowles_minka_bound,
    marginal_bound,
    semi_monte_carlo_bound,
    wishart_penalty,
)
from mmseg_vbll.functional.logits import InverseGammaNoise, LogitDistribution, LogNormalNoise, PointNoise
from mmseg_vbll.functional.monte_carlo import MonteCarloEstimator
from mmseg_vbll.functional.prediction import Prediction, mix_predictions, predict
from mmseg_vbll.functional.regression import (
    RegressionPrediction,
    expected_log_likelihood,
    fit_std_scale,
    predict_regression,
)

__all__ = [
    "AnalyticEstimator",
    "InverseGammaNoise",
    "LogNormalNoise",
    "LogitDistribution",
    "MonteCarloEstimator",
    "PointNoise",
    "Prediction",
    "RegressionPrediction",
    "expected_log_likelihood",
    "fit_std_scale",
    "gaussian_kl",
    "inverse_gamma_kl",
    "jensen_bound",
    "knowles_minka_bound",
    "marginal_bound",
    "mix_predictions",
    "predict",
    "predict_regression",
    "semi_monte_carlo_bound",
    "wishart_penalty",
]
