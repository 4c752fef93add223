"""Flags that several commands share."""

import argparse
from typing import Any


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")


def add_value_range(parser: Any) -> None:
    parser.add_argument(
        "--value-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="black and white in images of more than 8 bits",
    )
