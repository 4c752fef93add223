"""Whole jobs. Each command of `mmseg-vbll` is a call of one of these."""

from mmseg_vbll.apis.demonstration import DemoResult, demo
from mmseg_vbll.apis.fitting import FitResult, fit
from mmseg_vbll.apis.prediction import PredictResult, predict
from mmseg_vbll.apis.stock_scripts import test, train

__all__ = ["DemoResult", "FitResult", "PredictResult", "demo", "fit", "predict", "test", "train"]
