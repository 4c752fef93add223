"""mmengine accepts several shapes for one setting."""

from collections.abc import Mapping
from typing import Any


def metrics_of(cfg: Mapping[str, Any], split: str) -> list[dict[str, Any]]:
    """The settings of each metric of that split's evaluator, to read or to change."""
    evaluator = cfg.get(f"{split}_evaluator") or []
    metrics = evaluator.get("metrics", evaluator) if isinstance(evaluator, dict) else evaluator
    return [metrics] if isinstance(metrics, dict) else list(metrics)
