"""The parts of compare_speed.py."""
