"""The parts of `interruptions.py`."""
