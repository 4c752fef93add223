"""The `mmseg-vbll` command."""

from mmseg_vbll.cli.commands import main

__all__ = ["main"]
