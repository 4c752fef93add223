"""Flags that several commands share."""

import argparse


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU, if there is one)")
