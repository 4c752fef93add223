"""Kept until datasets/folder.py stops calling it."""


def on_dataset_built() -> None:
    pass
