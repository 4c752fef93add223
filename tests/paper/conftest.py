import importlib
import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def _compile_without_kernels(request):
    """On a CPU, building the kernels takes a minute, and tests none of our code."""
    on_gpu = request.node.get_closest_marker("cuda")
    with torch.compiler.set_stance(force_backend=None if on_gpu else "aot_eager"):
        yield


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """Runs a script in this process, and returns the cells of its table."""
    # One script turns the checks off.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def run(name, *arguments, table=None):
        monkeypatch.setattr(sys, "argv", [name, f"--work-dir={tmp_path}", *map(str, arguments)])
        importlib.import_module(name).main()
        text = (tmp_path / f"{table or name}.md").read_text(encoding="utf-8")
        assert "nan" not in text and "inf" not in text
        return [line[2:-2].split(" | ") for line in text.splitlines()[2:]]

    return run
