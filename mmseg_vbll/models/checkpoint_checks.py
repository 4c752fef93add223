"""mmengine only logs a checkpoint that does not fit, and goes on with random weights. This notices."""

from collections.abc import Mapping

from torch import Tensor

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.layers.posterior import FORMAT_VERSION

#: What a stock checkpoint lacks.
BAYESIAN_ENTRIES = ("decode_head.posterior.", "decode_head.novelty.")
_LAST_LAYER = ("decode_head.conv_seg.", *BAYESIAN_ENTRIES)
_TRAINING_ONLY = ("auxiliary_head.", ".loss_decode.", ".num_batches_tracked")


def check_format_version(loaded: Mapping[str, Tensor]) -> None:
    for name, value in loaded.items():
        if name.endswith(".posterior.format_version") and value > FORMAT_VERSION:
            raise CheckpointError(
                f"The checkpoint's posterior has format {int(value)}, and this mmseg-vbll reads up to "
                f"{FORMAT_VERSION}. Upgrade mmseg-vbll."
            )


def mismatched_keys(expected: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> list[str]:
    """The entries that prediction needs and that are missing, extra or of another shape."""
    wrong = [name for name, value in expected.items() if name not in loaded or loaded[name].shape != value.shape]
    # A dense posterior has all the entries of a diagonal one, and more.
    wrong += [
        name
        for name in loaded
        if name not in expected and name.startswith(("backbone.", "decode_head.", "second_opinion.backbone."))
    ]
    return [name for name in wrong if not any(part in name for part in _TRAINING_ONLY)]


def _only_lacks_posterior(mismatched: list[str]) -> bool:
    bayesian = all(name.startswith(BAYESIAN_ENTRIES) for name in mismatched)
    return bayesian and "decode_head.posterior.format_version" in mismatched


def check_can_train(mismatched: list[str]) -> None:
    if mismatched and not _only_lacks_posterior(mismatched):
        raise CheckpointError(
            f"The checkpoint does not fit the config: {len(mismatched)} entries are missing, extra or of another "
            f"shape, such as {mismatched[0]}. To train the rest from random values, as for new classes, set "
            "model.partial_checkpoint=True."
        )


def check_can_predict(mismatched: list[str], checkpoint: str = "The checkpoint") -> None:
    if not mismatched:
        return
    if _only_lacks_posterior(mismatched):
        raise CheckpointError(
            f"{checkpoint} is a plain model's: it has no posterior, so it has no uncertainty to give. "
            "Give it one with `mmseg-vbll fit`, and use the config and checkpoint that this writes."
        )
    raise CheckpointError(
        f"{checkpoint} does not fit the config: {len(mismatched)} entries are missing, extra or of another shape, "
        f"such as {mismatched[0]}. Use the config that it was trained with."
    )


def check_can_freeze(mismatched: list[str] | None) -> None:
    """`mismatched` is None if no checkpoint was loaded."""
    untrained = [name for name in mismatched or () if not name.startswith(_LAST_LAYER)]
    if mismatched is None or untrained:
        cause = f"the checkpoint does not fit at {untrained[0]}" if untrained else "no checkpoint was loaded"
        raise CheckpointError(
            f"freeze_features=True would freeze untrained weights, since {cause}. "
            "Set load_from to a checkpoint of the same backbone and decoder."
        )
