"""From images' scores to their expected quality, what to accept, class areas, and what to label. All on arrays."""

from mmseg_vbll.decisions.acceptance import accept, acceptance_threshold, more_labels_needed
from mmseg_vbll.decisions.areas import Shares, estimate_shares
from mmseg_vbll.decisions.familiarity import HeldOut, is_unfamiliar_run, unfamiliar_threshold
from mmseg_vbll.decisions.quality import background_of, dice, expected_dice
from mmseg_vbll.decisions.sampling import choose_for_training, draw_audit, looks_random, training_candidates

__all__ = [
    "HeldOut",
    "Shares",
    "accept",
    "acceptance_threshold",
    "background_of",
    "choose_for_training",
    "dice",
    "draw_audit",
    "estimate_shares",
    "expected_dice",
    "is_unfamiliar_run",
    "looks_random",
    "more_labels_needed",
    "training_candidates",
    "unfamiliar_threshold",
]
