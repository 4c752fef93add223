"""The parts of compare_objects.py."""
