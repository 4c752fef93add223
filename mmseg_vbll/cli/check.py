"""`mmseg-vbll check`."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mmseg_vbll import apis

if TYPE_CHECKING:
    from mmseg_vbll.datasets.checks import SplitReport


def print_reports(reports: "Sequence[SplitReport]") -> None:
    """Print each class's share of the pixels and its number of masks, and then the warnings."""
    names = list(dict.fromkeys(name for report in reports for name in report.pixels))
    width = max(map(len, [*names, "other files skipped"])) + 2

    def row(title: str, cells: Sequence[object]) -> None:
        print(f"{title:<{width}}" + "".join(f"{cell!s:>18}" for cell in cells))

    def share(report: "SplitReport", pixels: int) -> str:
        return f"{pixels / max(sum(report.pixels.values()) + report.void_pixels, 1):.2%}"

    row("", [report.name for report in reports])
    row("images", [report.images for report in reports])
    row("other files skipped", [report.skipped for report in reports])
    for name in names:
        row(name, [f"{share(r, r.pixels.get(name, 0))} in {r.occurrences.get(name, 0)}" for r in reports])
    row("(void)", [share(report, report.void_pixels) for report in reports])
    sys.stdout.flush()
    for warning in dict.fromkeys(warning for report in reports for warning in report.warnings):
        print(f"Warning: {warning}", file=sys.stderr)


def _run(options: argparse.Namespace) -> int:
    result = apis.check(options.config)
    print_reports(result.splits)
    print(f"\nProblems: {len(result.problems)}" + "".join(f"\n- {problem}" for problem in result.problems))
    return 1 if result.problems else 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("check", help="list every problem in a config's data, and the class frequencies")
    parser.add_argument("config", metavar="CONFIG")
    parser.set_defaults(run=_run)
