"""The parts of compare_teaching.py."""
