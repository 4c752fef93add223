"""Describe the package's public interface. Run this file to rewrite interface.json from the first release.

A signature is a list of parameters: "name" or "name=default", with "*" before the keyword-only ones and "**" if
any other keyword is accepted. A command's arguments and flags are written in the same way.
"""

import argparse
import importlib
import inspect
import json
import pkgutil
import tempfile
from pathlib import Path

import pytest
from releases import FIRST, run_with_release

SNAPSHOT = Path(__file__).with_suffix(".json")
PUBLIC_MODULES = "apis cli datasets engine errors evaluation functional layers models surrogate"


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("mmseg_vbll")


def _parameters(function):
    """The positional parameters, the keyword-only ones, and whether there is a **kwargs."""
    positional, keywords, takes_more = [], [], False
    for name, parameter in inspect.signature(function).parameters.items():
        default = parameter.default
        text = (
            name if default is parameter.empty else f"{name}={getattr(default, '__name__', None) or repr(default)}"
        )
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_more = True
        elif name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
            (keywords if parameter.kind is parameter.KEYWORD_ONLY else positional).append(text)
    return positional, keywords, takes_more


def signature(value):
    """For a class, this includes the keywords that **kwargs passes to our base classes."""
    if not callable(value):
        return []
    functions = [value]
    if inspect.isclass(value):
        functions = [
            vars(base)["__init__"] for base in value.__mro__ if is_ours(base) and "__init__" in vars(base)
        ]
        if not functions:
            return ["*", "**"]
    positional, keywords, takes_more = _parameters(functions[0])
    for function in functions[1:]:
        if takes_more:
            known = {text.partition("=")[0] for text in positional + keywords}
            first, second, takes_more = _parameters(function)
            # A base's required parameters are supplied by the subclass.
            keywords += [text for text in first + second if "=" in text and text.partition("=")[0] not in known]
    return [*positional, "*", *keywords, *["**"] * takes_more]


def _describe(path, value):
    yield path, signature(value)
    if not inspect.isclass(value):
        return
    for name in dir(value):
        owner = next(base for base in value.__mro__ if name in vars(base))
        if is_ours(owner) and (name == "__call__" or not name.startswith("_")):
            yield f"{path}.{name}", signature(getattr(value, name))


def exported_names(module):
    return getattr(module, "__all__", None) or [name for name, value in vars(module).items() if is_ours(value)]


def python_names():
    found = {}
    for name in ("mmseg_vbll", *(f"mmseg_vbll.{name}" for name in PUBLIC_MODULES.split())):
        module = importlib.import_module(name)
        for exported in exported_names(module):
            found.update(_describe(f"{name}:{exported}", getattr(module, exported)))
    return found


def error_bases():
    from mmseg_vbll import errors

    return {
        name: [base.__name__ for base in getattr(errors, name).__mro__[1:-2]] for name in exported_names(errors)
    }


def registered_classes():
    from mmseg import registry

    return {
        f"{name}:{key}": signature(value)
        for name in registry.__all__
        for key, value in getattr(registry, name).module_dict.items()
        if is_ours(value)
    }


def _command_signature(parser):
    positional, flags = [], []
    for action in parser._actions:
        count = "" if action.nargs in (None, "?") else f"[{action.nargs}]"
        default = "" if action.required else f"={action.default!r}"
        for name in action.option_strings or [str(len(positional))]:
            (flags if action.option_strings else positional).append(name + count + default)
            flags += [f"{name} {choice}=None" for choice in action.choices or ()]
    return [*positional, "*", *flags]


def commands():
    from mmseg_vbll.cli import main

    def stop_with_parser(parser, *arguments):
        raise SystemExit(parser)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(argparse.ArgumentParser, "parse_known_args", stop_with_parser)
        main([])
    actions = stop.value.code._actions
    (subcommands,) = (action for action in actions if isinstance(action, argparse._SubParsersAction))
    found = {name: _command_signature(parser) for name, parser in subcommands.choices.items()}
    return found | {flag: [] for action in actions for flag in action.option_strings}


def current_signatures(paths):
    """The signatures of those of the "module:name" paths that exist."""
    found = {}
    for path in paths:
        try:
            found[path] = signature(pkgutil.resolve_name(path))
        except (ImportError, AttributeError):
            continue
    return found


def _split(parameters):
    count = parameters.index("*") if "*" in parameters else 0
    defaults = {text.partition("=")[0]: text.partition("=")[2] for text in parameters if text != "*"}
    return list(defaults)[:count], defaults


def breaking_changes(released, current):
    """What would break a caller of the released signatures. New optional parameters break nothing."""
    problems = [f"{path} is gone" for path in released if path not in current]
    for path in (path for path in released if path in current and released[path]):
        (old_order, old), (new_order, new) = _split(released[path]), _split(current[path])
        if new_order[: len(old_order)] != old_order:
            problems.append(f"{path} took {old_order} by position, and now takes {new_order}")
        for name, default in old.items():
            if name not in new:
                problems.append(f"{path} has lost {name}")
            elif default and new[name] != default:
                problems.append(f"{path} had {name}={default}, and now has {name}={new[name]}")
        problems += [f"{path} now needs {name}" for name in new if not new[name] and name not in (*old, "**")]
    return problems


def write_snapshot():
    sections = (python_names, error_bases, registered_classes, commands)
    blocks = []
    for section in sections:
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section().items())
        blocks.append(f' "{section.__name__}": {{\n{lines}\n }}')
    SNAPSHOT.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_with_release(FIRST, "import interface; interface.write_snapshot()", Path(scratch).resolve())
