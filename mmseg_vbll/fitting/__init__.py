"""Fit last layers, scorers and small decoders to sampled pixels, with the backbone frozen."""
