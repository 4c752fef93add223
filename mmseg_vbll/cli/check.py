"""`mmseg-vbll check`."""

import argparse
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.reports import print_reports


def _run(options: argparse.Namespace) -> int:
    result = apis.check(options.config)
    print_reports(result.splits)
    print(f"\nProblems: {len(result.problems)}" + "".join(f"\n- {problem}" for problem in result.problems))
    return 1 if result.problems else 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("check", help="list every problem in a config's data, and the class frequencies")
    parser.add_argument("config", metavar="CONFIG")
    parser.set_defaults(run=_run)
