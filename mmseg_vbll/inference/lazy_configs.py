"""Convert a pure-Python config, whose `type`s are imported classes, to the text form that names them."""

from typing import Any

import mmseg.registry
from mmengine import Config, Registry
from mmengine.config.lazy import LazyAttr, LazyObject

_REGISTRIES = [value for value in vars(mmseg.registry).values() if isinstance(value, Registry)]
# Their classes are registered without any `custom_imports`.
_HOST_PACKAGES = ("mmseg", "mmcv", "mmengine", "torch")


def _type_name(kind: Any) -> str:
    """Its name in mmseg's registries, or else its import path, which they resolve too."""
    for registry in _REGISTRIES if kind.__module__.partition(".")[0] in (*_HOST_PACKAGES, "mmseg_vbll") else ():
        visible = {**registry.root.module_dict, **registry.module_dict}
        names = [name for name, entry in visible.items() if entry is kind]
        if names:
            return kind.__name__ if kind.__name__ in names else names[0]
    return f"{kind.__module__}.{kind.__qualname__}"


def _as_text(value: Any, key: Any = "") -> Any:
    if isinstance(value, dict):
        return {name: _as_text(inner, name) for name, inner in dict.items(value)}
    if type(value) in (list, tuple):
        return type(value)(map(_as_text, value))
    if not isinstance(value, LazyObject | LazyAttr):
        return value
    built = value.build()
    return _type_name(built) if str(key).endswith("type") and callable(built) else built


def as_text_config(cfg: Config) -> Config:
    """A config with the same settings and no imports. A text config is returned as it is."""
    named = cfg.to_dict()
    if named.keys() == cfg.keys():
        return cfg
    settings = _as_text({key: value for key, value in dict.items(cfg._cfg_dict) if key in named})
    # Classes needed no scope and no imports, but their names do.
    settings["default_scope"] = settings.get("default_scope") or "mmseg"
    if "mmseg_vbll." in str(named):
        settings.setdefault("custom_imports", dict(imports=["mmseg_vbll"]))
    return Config(settings, cfg.text, cfg.filename)
