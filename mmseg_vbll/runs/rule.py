"""`rule.json`: the threshold that `decide` learned for new images, and for which model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmseg_vbll.decisions.acceptance import CONFIDENCE
from mmseg_vbll.errors import DataError
from mmseg_vbll.io.atomic import finish_replacing
from mmseg_vbll.io.versioned import VersionedJson
from mmseg_vbll.runs.migrations import background_of_rule, upgrade_rule

RULE = "rule.json"
_ADVICE = f"Give --rule the {RULE} that `mmseg-vbll decide` wrote."
_JSON = VersionedJson("mmseg-vbll-rule", 2, "a rule", _ADVICE, max_bytes=2**20)


def describe_bad(min_dice: float | None, scored: Sequence[str]) -> str:
    """`scored` are the classes that Dice is the mean over."""
    classes = f" on {', '.join(scored)}" if scored else ""
    return "would be marked bad" if min_dice is None else f"have a Dice below {min_dice:g}{classes}"


@dataclass(frozen=True)
class Rule:
    """A familiar image is accepted if its expected Dice reaches `threshold`. None accepts nothing.

    Attributes:
        model: the hash of the weights and of the settings that change a prediction.
        checkpoint: the weights' file, for messages.
        min_dice: the least Dice of a good image, or None if a reviewer marked the images.
        risk: the share of bad images that is allowed among the accepted.
        audited: how many images it was learned from.
        background: the index of the class that Dice leaves out.
        scored: the names of the other classes.
    """

    model: str
    checkpoint: str
    min_dice: float | None
    risk: float
    audited: int
    threshold: float | None
    background: int | None
    scored: tuple[str, ...]

    @property
    def promise(self) -> str:
        if self.threshold is None:
            return f"The rule accepts nothing: its {self.audited:,} audited images support no threshold."
        return (
            f"With {CONFIDENCE:.0%} confidence, at most {100 * self.risk:g}% of the new images that are familiar "
            f"and have an expected Dice of {self.threshold:.3g} or more "
            f"{describe_bad(self.min_dice, self.scored)}, in the long run, if they come from the same source as "
            f"the {self.audited:,} audited images."
        )

    def check_background(self, classes: Sequence[str], background: int | None) -> None:
        if background != background_of_rule(self.background, self.scored, classes):
            raise DataError(
                f"The rule for {self.checkpoint} scored other classes than this model does, since it took another "
                "for the background. Run `mmseg-vbll predict` and `decide` on its audited run again."
            )

    def decision(self, scores: Mapping[str, Any]) -> str:
        reaches = self.threshold is not None and scores.get("expected_dice", -1) >= self.threshold
        return "accept" if reaches and not scores.get("unfamiliar") else "review"

    def as_json(self) -> str:
        return _JSON.dumps(dict(promise=self.promise, confidence=CONFIDENCE) | dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Rule":
        finish_replacing(path.parent)
        if not path.is_file():
            raise DataError(f"{path} is not a file. {_ADVICE}")
        with _JSON.reading(path) as stored:
            content = upgrade_rule(path, stored)
            for name in ("min_dice", "risk", "threshold"):
                if not ((content[name] is None and name != "risk") or 0 <= content[name] <= 1):
                    raise ValueError(f"{name} is not between 0 and 1")
            content |= dict(audited=int(content["audited"]), scored=tuple(content["scored"]))
            return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})
