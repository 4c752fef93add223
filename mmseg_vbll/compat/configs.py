"""Read configs, whose settings mmengine accepts in several forms, and the config text in checkpoints."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from mmengine import Config, Registry
from mmengine.config import config as config_module


def type_name(settings: Mapping[str, Any]) -> str:
    """Return the class name in `type`, which may be a name, a name with a scope, or a class."""
    kind = settings.get("type", "")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def registered_class(settings: Mapping[str, Any], registry: Registry) -> type:
    """Return the class that `registry` would build from the settings, or `object` if it knows none."""
    kind = settings.get("type")
    kind = registry.get(kind) if isinstance(kind, str) else kind
    return kind if isinstance(kind, type) else object


def metrics_of(cfg: Mapping[str, Any], split: str) -> list[dict[str, Any]]:
    """Return the settings of each metric of a split's evaluator. Changing them changes the config."""
    evaluator = cfg.get(f"{split}_evaluator") or []
    metrics = evaluator.get("metrics", evaluator) if isinstance(evaluator, dict) else evaluator
    return [metrics] if isinstance(metrics, dict) else list(metrics)


def segmentor_of(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the segmentor's settings, also from inside a TTA model. Empty if the config has none."""
    model = cfg.get("model")
    return model.get("module", model) if isinstance(model, Mapping) else {}


def last_head_of(cfg: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the settings of the decode head, or of a cascade's last one. Empty if the config has none."""
    head = segmentor_of(cfg).get("decode_head") or {}
    return head if isinstance(head, Mapping) else head[-1]


def import_plugin(cfg: Config) -> None:
    """Add this package to the config's `custom_imports`."""
    settings = cfg.get("custom_imports") or {}
    imports = settings.get("imports") or []
    imports = [imports] if isinstance(imports, str) else imports
    cfg.custom_imports = {**settings, "imports": list(dict.fromkeys(["mmseg_vbll", *imports]))}


def _literal(node: ast.expr) -> Any:
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "dict":
        return {keyword.arg: _literal(keyword.value) for keyword in node.keywords}
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def parse_config_text(text: object) -> dict[str, Any]:
    """Read a dumped config without executing it. A value that is not a literal or a `dict(…)` becomes None."""
    try:
        assignments = [node for node in ast.parse(str(text)).body if isinstance(node, ast.Assign)]
    except (SyntaxError, ValueError, RecursionError):
        return {}
    return {getattr(node.targets[0], "id", ""): _literal(node.value) for node in assignments}


def _open_without_mark(file: Any, mode: str = "r", **options: Any) -> IO[Any]:
    if mode == "r":
        options["encoding"] = "utf-8-sig"
    return open(file, mode, **options)


@contextmanager
def accepting_byte_order_marks() -> Iterator[None]:
    """Let `Config.fromfile` read files, `_base_` ones too, that start with a byte order mark, as Notepad's do.

    It has no argument for the encoding.
    """
    nested = hasattr(config_module, "open")
    config_module.open = _open_without_mark
    try:
        yield
    finally:
        if not nested:
            vars(config_module).pop("open", None)
