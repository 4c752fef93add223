"""The public interface: what the last release's manual shows. Run this file to rewrite interface.json.

Each name has a list of parameters: "name" if it is required, "name=default" if its default is a number, a string
or a bool, and otherwise "name=?". Those before a "*" may be given by position. Commands are written alike.
"""

import argparse
import dataclasses
import importlib
import inspect
import itertools
import json
import re
import tempfile
import typing
from pathlib import Path

from releases import SECOND, run_with_release

SNAPSHOT = Path(__file__).with_suffix(".json")
MODULES = ("apis", "compat", "decisions", "engine", "errors", "functional", "layers", "surrogate")
METHODS = (
    "apis.Inferencer.__call__",
    "layers.VBLLClassifier.kl_terms",
    "layers.VBLLRegressor.kl_terms",
    "surrogate.VBLLSurrogate.fit",
    "MODELS.HetVBLLSegformerHead.distribution",
    "MODELS.HetVBLLSegformerHead.features",
    "MODELS.UncertaintyEncoderDecoder.add_maps",
)


def _is_from(value, package="mmseg_vbll"):
    return str(getattr(value, "__module__", "")).startswith(package)


def _optional(name, default):
    return f"{name}={default!r}" if isinstance(default, int | float | str) else f"{name}=?"


def _function_signature(function):
    """The positional parameters, the keyword-only ones, and whether there is a **kwargs."""
    positional, keywords, takes_more = [], [], False
    for name, parameter in inspect.signature(function).parameters.items():
        text = name if parameter.default is parameter.empty else _optional(name, parameter.default)
        if parameter.kind is parameter.VAR_KEYWORD:
            takes_more = True
        elif name != "self" and parameter.kind is not parameter.VAR_POSITIONAL:
            (keywords if parameter.kind is parameter.KEYWORD_ONLY else positional).append(text)
    return positional, keywords, takes_more


def _name(parameter):
    return parameter.partition("=")[0]


def signature(value):
    """This includes the keywords that **kwargs passes to our base classes, or to PredictOptions."""
    functions = [value]
    if inspect.isclass(value):
        functions = [
            vars(base)["__init__"] for base in filter(_is_from, value.__mro__) if "__init__" in vars(base)
        ]
    positional, keywords, takes_more = _function_signature(functions[0]) if functions else ([], [], False)
    if functions and "options" in inspect.signature(functions[0]).parameters and "PredictOptions" in value.__doc__:
        functions.append(importlib.import_module("mmseg_vbll.inference.options").PredictOptions.__init__)
    for function in functions[1:]:
        if takes_more:
            known = set(map(_name, positional + keywords))
            first, second, takes_more = _function_signature(function)
            # The subclass supplies its base's required parameters.
            keywords += [text for text in first + second if "=" in text and _name(text) not in known]
    return [*positional, "*", *keywords]


def registered_classes():
    """Our classes, by "REGISTRY.type". A hook or loop in mmengine's registry is in mmseg's as well."""
    import mmengine.registry
    import mmseg.registry

    return {
        f"{name}.{key}": value
        for module in (mmengine.registry, mmseg.registry)
        for name in mmseg.registry.__all__
        for key, value in getattr(module, name).module_dict.items()
        if _is_from(value)
    }


def python_names():
    """The signatures of registered classes, of exported functions and classes by "module.name", and of METHODS."""
    values = registered_classes()
    for module_name in MODULES:
        module = importlib.import_module(f"mmseg_vbll.{module_name}")
        defined = [name for name, value in vars(module).items() if _is_from(value, module.__name__)]
        values |= {f"{module_name}.{name}": getattr(module, name) for name in getattr(module, "__all__", defined)}
    values = {path: value for path, value in values.items() if callable(value)}
    for path in METHODS:
        owner, _, method = path.rpartition(".")
        values[path] = getattr(values[owner], method)
    return {path: signature(value) for path, value in values.items()}


def results():
    """The attributes of what each command's function returns."""
    from mmseg_vbll import apis

    attributes = {}
    for name in filter(str.islower, apis.__all__):
        result = typing.get_type_hints(getattr(apis, name))["return"]
        if dataclasses.is_dataclass(result):
            names = {*dir(result), *(field.name for field in dataclasses.fields(result))}
            attributes[name] = [f"{name}=?" for name in sorted(names) if not name.startswith("_")]
    return attributes


def _command_signature(parser):
    positional, flags = [], []
    for action in parser._actions:
        count = f"[{action.nargs}]" if action.nargs not in (None, "?") else ""
        # False and "" are the parser's own ways to say that a flag is absent.
        default = None if isinstance(action.default, bool) or action.default == "" else action.default
        for name in action.option_strings or [str(len(positional))]:
            text = name + count if action.required else _optional(name + count, default)
            (flags if action.option_strings else positional).append(text)
            flags += [f"{name} {choice}=?" for choice in action.choices or ()]
    return [*positional, "*", *flags]


def commands():
    from mmseg_vbll.cli.commands import _parser

    (subcommands,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {name: _command_signature(parser) for name, parser in subcommands.choices.items()}


def _split(parameters):
    """The names that may be given by position, and every parameter's default, which is "" if it is required."""
    count = parameters.index("*") if "*" in parameters else 0
    defaults = dict(text.partition("=")[::2] for text in parameters if text != "*")
    return list(defaults)[:count], defaults


def breaking_changes(released, current):
    """What would break a caller of the released signatures. A released [] promises the name alone."""
    problems = [f"{path} is gone" for path in released if path not in current]
    for path in (path for path in released if path in current and released[path]):
        (old_order, old), (new_order, new) = _split(released[path]), _split(current[path])
        if new_order[: len(old_order)] != old_order:
            problems.append(f"{path} took {old_order} by position, and now takes {new_order}")
        for name, default in old.items():
            if name not in new:
                problems.append(f"{path} has lost {name}")
            elif default and new[name] != default and not (default == "?" and new[name]):
                problems.append(f"{path} had {name}={default}, and now has {name}={new[name]}")
        problems += [f"{path} now needs {name}" for name in new if not new[name] and name not in old]
    return problems


def _documented(parameters, words, by_position):
    """The required parameters, and the optional ones that are among `words`."""

    def is_shown(text):
        return "=" not in text or re.split(r"[=\[ ]", text)[0] in words or text[0].isdigit()

    positional = (
        list(itertools.takewhile(is_shown, parameters[: len(_split(parameters)[0])])) if by_position else []
    )
    keywords = [text for text in parameters[len(positional) :] if text != "*" and is_shown(text)]
    return [*positional, "*", *keywords] if positional else keywords


def write_snapshot():
    """Describe the code in the current folder, as far as its manual names it in code spans and blocks."""
    pages = [Path("README.md"), *(page for page in Path("docs").glob("*.md") if page.stem != "architecture")]
    spans = re.findall(r"(?s)```.*?```|`.*?`", "".join(page.read_text("utf-8") for page in pages))
    code = " ".join(span for span in spans if not span.startswith(("```\n", "```text", "```console")))
    flags = set(re.findall(r"--[\w-]+", code))
    # Each flag is also a keyword argument.
    words = {*re.findall(r"\w+", code), *flags, *(flag[2:].replace("-", "_") for flag in flags)}
    files = {*re.findall(r"(?<![\w/])(?:configs|tools)/[\w/.-]+\.(?:py|sh)", code)}
    files |= {path.as_posix() for path in Path("configs").glob("[!_]*/*.py")}
    sections = dict(
        python_names={
            # A config gives a registered class its arguments by name.
            path: _documented(parameters, words, by_position=path[0].islower() or path in METHODS)
            for path, parameters in sorted(python_names().items())
            if path.rpartition(".")[2] in words or path in METHODS
        },
        results={name: _documented(names, words, by_position=False) for name, names in results().items()},
        commands={name: _documented(names, words, by_position=True) for name, names in commands().items()},
        files={name: [] for name in sorted(files)},
    )
    blocks = []
    for name, section in sections.items():
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in section.items())
        blocks.append(f' "{name}": {{\n{lines}\n }}')
    SNAPSHOT.write_text("{\n" + ",\n".join(blocks) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_with_release(SECOND, "import interface; interface.write_snapshot()", Path(scratch).resolve())
