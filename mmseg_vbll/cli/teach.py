"""`mmseg-vbll teach`."""

import argparse
import shlex
import tempfile
import threading
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Any

from mmseg_vbll import apis
from mmseg_vbll.cli.options import add_device, add_image_options


def _open_page(url: str, private: Path | None) -> None:
    """Print the address and, given a folder that only this user can read, open it in the browser."""
    print(f"Teach at {url}\nEvery answer is saved at once. Ctrl-C writes the model and stops.", flush=True)
    if private:
        # Other users can see a browser's command line, so the token goes in a file.
        redirect = private / "teach.html"
        with suppress(OSError):
            redirect.write_text(f'<meta http-equiv="refresh" content="0;url={url}">')
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=(redirect.as_uri(),), daemon=True).start()


def _run(options: argparse.Namespace) -> int:
    flags = {name: value for name, value in vars(options).items() if name not in ("run", "no_browser")}
    with tempfile.TemporaryDirectory() as folder:
        private = None if options.no_browser else Path(folder)
        result = apis.teach(**flags, on_ready=lambda url: _open_page(url, private))
    state = result.state
    print(f"\n{state.answers:,} answers, and {state.strokes:,} clicks and strokes, are in {options.out_dir}.")
    for entry in state.classes:
        print(f"{entry.labels:>7,}  {entry.name}")
    if accuracy := state.accuracy:
        print(
            f"\nAccuracy: {accuracy.value:.0%} ({accuracy.low:.0%} to {accuracy.high:.0%}). {state.accuracy_note}"
        )
    if state.unreadable:
        print(f"\nSkipped, as they cannot be used: {', '.join(file.name for file in state.unreadable)}")
    if result.config is None:
        print("\nThere is no model yet, since that needs labels of two classes. The same command goes on.")
    else:
        files = shlex.join([str(result.config), str(result.checkpoint)])
        print(f"\nThe same command goes on. Next: mmseg-vbll predict {files} IMAGES --out DIR")
    return 1 if state.unreadable else 0


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("teach", help="make a model by clicking on images in the browser")
    parser.add_argument("images", metavar="IMAGES", help="a folder, or one file; it is never changed")
    parser.add_argument(
        "--out", dest="out_dir", required=True, metavar="DIR", help="for the answers and the model"
    )
    parser.add_argument(
        "--classes", nargs="+", default=(), metavar="NAME", help="names to begin with; with --answers, as for init"
    )
    parser.add_argument(
        "--from", dest="start_from", metavar="MODEL_DIR", help="a few-image model to correct, or to add a class to"
    )
    parser.add_argument("--port", type=int, metavar="P", help="(default: 8765, or any that is free)")
    parser.add_argument("--no-browser", action="store_true", help="only print the page's address")

    masks = parser.add_argument_group("with no page")
    masks.add_argument("--answers", metavar="MASKS", help="answer from a folder of masks, or an export")
    masks.add_argument("--count", type=int, metavar="N", help="how many answers to give, first clicks included")
    masks.add_argument("--seed", type=int, metavar="S", help="(default: 0)")
    masks.add_argument("--void", nargs="+", metavar="VALUE", help="mask values that mean no label")

    model = parser.add_argument_group("the images and the model")
    model.add_argument("--scale", type=float, metavar="F", help="resize each side by F before the network")
    add_image_options(model)
    model.add_argument("--backbone", metavar="NAME", help="a DINOv2's name or folder (default: dinov2-small)")
    add_device(parser)
    parser.set_defaults(run=_run)
