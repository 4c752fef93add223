"""`mmseg-vbll decide`."""

import argparse
import math
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmseg_vbll import apis

if TYPE_CHECKING:
    from mmseg_vbll.runs.object_audit import ObjectResult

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


def _print_objects(result: "ObjectResult", folder: Path, units: str, is_complete: bool) -> None:
    audited = f"Audited: {result.real + result.false:,}, of which {result.false:,} false"
    print(
        f"Objects. Accept: {result.accept:,}. Review: {result.review:,}. {audited}. See {folder / 'objects.csv'}."
    )
    if result.promise:
        print(result.promise)
    elif is_complete and result.review and result.real + result.false:
        print("No object can be accepted. That takes a larger audit, a higher --risk, or a better model.")
    known = [(name, total) for name, total in result.totals.items() if not math.isnan(total.count)]
    if known:
        print(f"Counts, with 95% intervals ({folder / 'areas.csv'}):")
    for name, total in sorted(known, key=lambda item: -item[1].count)[:_SHOWN_CLASSES]:
        interval = (
            f"in too few audited {units} for an interval"
            if math.isnan(total.low)
            else f"{total.low:,.0f} to {total.high:,.0f}"
        )
        line = f"  {name}: {total.count:,.0f} ({interval}), predicted {total.predicted:,}."
        if total.labelled:
            line += f" The model misses {total.missed / total.labelled:.0%} of the {total.labelled:,} audited."
        print(line)
    if result.has_intervals:
        level = "90%" if units == "images" else "95%"
        print(f"{folder / 'counts.csv'} has each image's count and area, with {level} intervals.")
        print("Those of the areas hold only if you corrected the outlines exactly.")
    elif known and units == "images":
        print("Intervals for each image need an audit of at least 9.")
    for note in result.notes:
        print(note)


def _print_images(result: "apis.DecideResult", folder: Path) -> None:
    bad = len(result.bad) - len(result.missing)
    missing = f" and {len(result.missing):,} without a verdict" if result.missing else ""
    print(
        f"Accept: {len(result.accept):,}. Review: {len(result.review):,}. Audited: {len(result.audited):,}, "
        f"of which {bad:,} {'is' if bad == 1 else 'are'} bad{missing}. See {folder / 'scores.csv'}."
    )
    if result.min_dice is not None:
        print(f"Dice scores {', '.join(result.scored)}.")
    if result.more_labels == 0:
        print(result.promise)
    elif result.review and not result.missing:
        print(_why_nothing(result, str(folder)))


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
        unknown=options.unknown,
        classes=options.classes,
    )
    units = "windows" if result.window else "images"
    if result.judges_images:
        _print_images(result, folder)
    else:
        print(f"Audited {units}: {len(result.audited):,}.")
    if result.ignored:
        print(
            f"Labelled {units} that were not drawn, and do not count towards the audit: {len(result.ignored):,}."
        )
    if result.objects:
        _print_objects(result.objects, folder, units, not result.missing)
    _print_shares(result.shares, folder / "areas.csv")
    if result.unfamiliar and result.judges_images:
        print(
            "These images are unfamiliar to the model, so no rule covers runs like this one. Audit each of them."
        )
    elif result.rule and not result.missing:
        print(_about_rule(result.rule.threshold, folder / "rule.json"))
    for warning in result.warnings:
        print(warning, file=sys.stderr)
    return 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("decide", help="accept or review a run's images and objects, from a random audit")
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
        help="the share of bad images or false objects among the accepted (default: %(default)s)",
    )
    parser.add_argument("--void", nargs="+", default=(), metavar="VALUE", help="labels to leave out")
    parser.add_argument(
        "--classes", nargs="+", default=(), metavar="NAME=VALUE", help="the masks' values, if not the model's own"
    )
    parser.add_argument("--unknown", nargs="+", default=(), metavar="VALUE", help="labels of objects of no class")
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
