"""mmengine only logs a checkpoint that does not fit, and goes on with random weights. This notices."""

from collections.abc import Mapping

from torch import Tensor

from mmseg_vbll.errors import CheckpointError
from mmseg_vbll.layers.posterior import FORMAT_VERSION

_TRAINING_ONLY = ("auxiliary_head.", ".loss_decode.", ".num_batches_tracked")


def check_format_version(loaded: Mapping[str, Tensor]) -> None:
    for name, value in loaded.items():
        if name.endswith(".posterior.format_version") and value > FORMAT_VERSION:
            raise CheckpointError(
                f"The checkpoint's posterior has format {int(value)}, and this mmseg-vbll reads up to "
                f"{FORMAT_VERSION}. Upgrade mmseg-vbll."
            )


def describe_misfit(expected: Mapping[str, Tensor], loaded: Mapping[str, Tensor]) -> str | None:
    """Why a model with the `expected` state cannot predict from the `loaded` one, with the fix; or None."""
    wrong = [name for name, value in expected.items() if name not in loaded or loaded[name].shape != value.shape]
    # A dense posterior has all the entries of a diagonal one, and more.
    wrong += [name for name in loaded if name not in expected and name.startswith(("backbone.", "decode_head."))]
    wrong = [name for name in wrong if not any(part in name for part in _TRAINING_ONLY)]
    if not wrong:
        return None
    if all(".posterior." in name for name in wrong) and not any(".posterior." in name for name in loaded):
        return (
            "The checkpoint is a plain model's: it has no posterior, so it has no uncertainty to give. "
            "Train one on it first, with load_from=<the checkpoint> and model.freeze_features=True."
        )
    return (
        f"The checkpoint does not fit the config: {len(wrong)} entries are missing, extra or of another shape, "
        f"such as {wrong[0]}. Use the config that it was trained with."
    )
