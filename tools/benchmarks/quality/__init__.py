"""The parts of compare_quality.py."""
