"""Old names, until their callers have switched."""

from typing import Any

from mmseg_vbll.labels import MaskSpec
from mmseg_vbll.loading.mask_format import stored_mask_spec

LabelFormat = MaskSpec


def stored_label_format(model: Any) -> Any:
    return stored_mask_spec(model.cfg, model.data.meta, model.meta)
