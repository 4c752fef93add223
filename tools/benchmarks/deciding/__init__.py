"""The parts of compare_decisions.py."""
