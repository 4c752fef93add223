"""Flags that several commands share."""

import argparse
from typing import Any


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")


def add_scale(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--scale", type=float, metavar="F", help="resize each side by F before the network")


def add_image_options(parser: Any) -> None:
    parser.add_argument(
        "--value-range",
        nargs=2,
        type=float,
        metavar=("LOW", "HIGH"),
        help="black and white in images of more than 8 bits",
    )
    parser.add_argument("--bands", nargs="+", type=int, metavar="N", help="the bands to read, counted from 1")
    parser.add_argument(
        "--picture-bands", nargs=3, type=int, metavar=("R", "G", "B"), help="the bands that pictures show"
    )
    parser.add_argument(
        "--no-data", type=float, metavar="VALUE", help="what marks missing pixels, where the files do not say"
    )
