"""Variational Bayesian last layers for MMSegmentation. Importing this registers every component."""

from mmseg_vbll import compat  # isort: skip (mmseg cannot be imported before it)
from mmseg_vbll import datasets, engine, evaluation, models
from mmseg_vbll.version import __version__

__all__ = ["__version__", "compat", "datasets", "engine", "evaluation", "models"]
