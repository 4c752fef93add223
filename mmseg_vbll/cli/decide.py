"""`mmseg-vbll decide`."""

import argparse
import math
import shlex
import sys
from pathlib import Path
from typing import Any

from mmseg_vbll import apis

_SHOWN_CLASSES = 6


def _why_nothing(result: "apis.DecideResult", folder: str) -> str:
    if result.more_labels is None:
        return (
            "Nothing can be accepted, and more labels would not help: even the best-scored images are bad too "
            "often, or too few. Allow a higher risk or a lower Dice, or improve the model."
        )
    command = f"pick {shlex.quote(folder)} --for audit --count {result.more_labels} --seed {result.next_seed}"
    return (
        f"Nothing can be accepted yet. It would take at least {result.more_labels:,} more audited images, "
        f"if they turn out like these: mmseg-vbll {command}"
    )


def _print_shares(shares: dict[str, tuple[float, ...]], path: Path) -> None:
    known = [(name, values) for name, values in shares.items() if not math.isnan(values[1])]
    if not known:
        print(
            f"{path} has the predicted shares only. To correct them, every audited image needs a corrected or "
            "confirmed mask, and there must be three or more."
        )
        return
    print(f"Shares of the area, with 95% intervals ({path}):")
    for name, (predicted, share, low, high) in sorted(known, key=lambda item: -item[1][1])[:_SHOWN_CLASSES]:
        interval = "too rare for an interval" if math.isnan(low) else f"{low:.1%} to {high:.1%}"
        print(f"  {name}: {share:.1%} ({interval}), predicted {predicted:.1%}")


def _about_rule(threshold: float | None, path: Path) -> str:
    if threshold is None:
        return f"{path} accepts no new image: a fixed threshold needs a larger audit, or a higher risk."
    return f"For new images, `predict --rule {path}` accepts an expected Dice of {threshold:.3g} or more."


def _run(options: argparse.Namespace) -> int:
    folder = Path(options.folder)
    # --confirm with no name confirms all.
    confirm = options.confirm == [] or options.confirm or False
    result = apis.decide(
        folder,
        options.labels,
        options.min_dice,
        options.risk,
        void=options.void,
        confirm=confirm,
        random_sample=options.random_sample,
    )
    bad = len(result.bad) - len(result.missing)
    missing = f" and {len(result.missing):,} without a verdict" if result.missing else ""
    print(
        f"Accept: {len(result.accept):,}. Review: {len(result.review):,}. Audited: {len(result.audited):,}, "
        f"of which {bad:,} {'is' if bad == 1 else 'are'} bad{missing}. See {folder / 'scores.csv'}."
    )
    if result.ignored:
        print(f"Labelled images that were not drawn, and do not count towards the audit: {len(result.ignored):,}.")
    if result.min_dice is not None:
        print(f"Dice scores {', '.join(result.scored)}.")
    if result.more_labels == 0:
        print(result.promise)
    elif result.review and not result.missing:
        print(_why_nothing(result, options.folder))
    _print_shares(result.shares, folder / "areas.csv")
    if result.unfamiliar:
        print(
            "These images are unfamiliar to the model, so no rule covers runs like this one. Audit each of them."
        )
    elif result.rule and not result.missing:
        print(_about_rule(result.rule.threshold, folder / "rule.json"))
    for warning in result.warnings:
        print(warning, file=sys.stderr)
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("decide", help="accept or review each image of a run, from a random audit")
    parser.add_argument("folder", metavar="RUN", help="the folder that `predict` wrote")
    parser.add_argument(
        "--labels", required=True, nargs="+", metavar="PATH", help="the audit's masks or export, or a CSV of marks"
    )
    parser.add_argument("--min-dice", type=float, metavar="D", help="with masks: an image below this is bad")
    parser.add_argument(
        "--risk",
        type=float,
        default=0.1,
        metavar="R",
        help="the share of bad accepted images (default: %(default)s)",
    )
    parser.add_argument("--void", nargs="+", default=(), metavar="VALUE", help="labels to leave out")
    parser.add_argument(
        "--confirm",
        nargs="*",
        metavar="NAME",
        help="these untouched drafts are checked and right; with no name, all",
    )
    parser.add_argument(
        "--random-sample", action="store_true", help="you drew the labelled images at random, without `pick`"
    )
    parser.set_defaults(run=_run)
