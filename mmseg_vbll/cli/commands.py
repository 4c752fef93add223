"""The list of commands. Exit status: 0 done, 1 some inputs failed, 2 nothing could be done."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence

from mmseg_vbll import apis
from mmseg_vbll.cli import check, convert, decide, demo, export, fit, init, pick, predict, teach
from mmseg_vbll.compat.quiet import hide_routine_warnings
from mmseg_vbll.errors import VBLLError
from mmseg_vbll.version import __version__

_COMMANDS = (demo, teach, init, check, fit, predict, pick, decide, export, convert)
_STOCK_SCRIPTS = ("train", "test")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mmseg-vbll", description="Uncertainty maps for MMSegmentation.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        command.add_parser(commands)
    for name in _STOCK_SCRIPTS:
        commands.add_parser(name, help=f"run mmseg's {name} script, with its flags")
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    options, extra = parser.parse_known_args(arguments)
    # Python 3.11's argparse misses fit's optional CHECKPOINT if it comes after a flag.
    if getattr(options, "checkpoint", "") is None and len(extra) == 1 and not extra[0].startswith("-"):
        options.checkpoint = extra[0]
        return options
    return parser.parse_args(arguments)


@hide_routine_warnings()
def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not end a finished job in a traceback.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if arguments and arguments[0] in _STOCK_SCRIPTS:
            getattr(apis, arguments[0])(arguments[1:])
            return 0
        options = _parse(arguments)
        status: int = options.run(options)
        return status
    except (VBLLError, OSError) as error:
        print(f"mmseg-vbll: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print(
            "mmseg-vbll: interrupted. `predict` and `teach` go on when run again, and `train` with --resume.",
            file=sys.stderr,
        )
        return 130
    except Exception:
        # Python's own status would be 1, which here promises that the other inputs are done.
        traceback.print_exc()
    return 2
