"""From images' scores to their expected quality, what to accept, class areas, and what to label. All on arrays."""

from mmseg_vbll.decisions.acceptance import accept, acceptance_threshold, more_labels_needed
from mmseg_vbll.decisions.familiarity import is_unfamiliar_run, unfamiliar_threshold
from mmseg_vbll.decisions.quality import background_of, dice, expected_dice

__all__ = [
    "accept",
    "acceptance_threshold",
    "background_of",
    "dice",
    "expected_dice",
    "is_unfamiliar_run",
    "more_labels_needed",
    "unfamiliar_threshold",
]
