"""Variational Bayesian last layers for MMSegmentation. Importing this registers every component."""

from mmseg_vbll.startup import start
from mmseg_vbll.version import __version__

__all__ = ["__version__"]

start()
