"""Variational Bayesian last layers for MMSegmentation. Importing this registers every component."""

import os
import sys
from pathlib import Path

# OpenMP's threads spin while they wait, which beside other busy processes makes a training step many times slower.
# It reads its settings when torch is imported, before the command's `main` runs. Other programs are left alone.
# While `python -m NAME` imports NAME, argv[0] is "-m".
if (
    Path(*sys.argv[:1]).stem == "mmseg-vbll"
    or (sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)].removeprefix("-m") == __name__)
) and not os.environ.keys() & {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"}:
    # With no spinning at all, prediction on an idle machine is slower. Only GNU's OpenMP reads the count.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", GOMP_SPINCOUNT="10000")

from mmseg_vbll import compat  # isort: skip (mmseg cannot be imported before it)
from mmseg_vbll import datasets, engine, evaluation, models
from mmseg_vbll.version import __version__

__all__ = ["__version__", "compat", "datasets", "engine", "evaluation", "models"]
