"""A pytest plugin that skips a file or a test which fails for want of an optional package."""

import importlib.util
import re

import pytest

#: What the extras bring, by import name.
OPTIONAL = {
    *("botorch", "gpytorch", "huggingface_hub", "safetensors", "timm", "torchvision", "transformers", "triton"),
    *("onnx", "onnxruntime", "onnxscript", "Box2D", "cityscapesscripts", "gymnasium", "hypothesis", "joblib"),
    *("laplace", "marionette_driver", "playwright", "sklearn", "starlette", "torchmetrics", "uvicorn", "vbll"),
}
# Python's own message, and that of our `require`.
_MISSING = re.compile(r"No module named '(\w+)|needs (\w+)(?: and \w+)*, which this environment lacks")


def _skip_if_a_package_is_missing(report, node):
    if report.failed:
        named = {name for match in _MISSING.findall(report.longreprtext + report.capstderr) for name in match}
        if missing := sorted(name for name in named & OPTIONAL if importlib.util.find_spec(name) is None):
            report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"needs {' and '.join(missing)}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_a_package_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_a_package_is_missing((yield), item)
