"""Errors that a user can fix. Each message names the thing, the cause and the fix."""


class VBLLError(Exception):
    """Base of the errors that the command line prints without a traceback."""


class ConfigError(VBLLError, ValueError):
    """A setting is wrong or missing."""


class CheckpointError(VBLLError, ValueError):
    """A checkpoint cannot be read, or does not fit the model."""


class DataError(VBLLError, ValueError):
    """An input file or an output folder cannot be used."""


class TrainingError(VBLLError, RuntimeError):
    """Training cannot go on. The checkpoints that it has saved are whole."""


class InstallError(VBLLError, ImportError):
    """A package is missing, or clashes with another."""
