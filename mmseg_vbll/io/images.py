"""Moved."""
# ruff: noqa

from mmseg_vbll.io.pixel_values import (
    ValueRange,
    is_deep,
    sample_of,
    usual_range,
    detail_range,
    sample_step,
    every_nth,
    mean_pixel,
    as_bytes,
    with_mean_where_missing,
)
