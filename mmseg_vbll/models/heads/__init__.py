"""Decode heads with a Bayesian last layer, and their losses."""
