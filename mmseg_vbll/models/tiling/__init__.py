"""Sliding windows, and resampling their outputs to the image."""
