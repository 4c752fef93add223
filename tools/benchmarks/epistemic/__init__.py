"""The parts of compare_epistemic.py."""
