"""Triton kernels for prediction on CUDA. Importing this package's modules needs Triton.

`numerics`, `logits`, `quadrature` and `analytic` restate the torch modules of those names, which explain the
maths and are the reference. `stages` has the two kernels, and `launch` their interface for tensors.

A program holds a block of B places × classes, padded to a power of two. `real` is False in the padding.
"""
