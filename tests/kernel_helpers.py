"""Run the Triton kernels with no GPU: in Triton's interpreter, or through its compiler alone."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from mmseg_vbll.models import kernel_check
from mmseg_vbll.models.segmentors import encoder_decoder

DEVICES = [pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.cuda)]


@contextmanager
def kernels_on(device, program_logits=2**10):
    """Let models on this device use the kernels, as in a new process.

    TRITON_INTERPRET would have to be set before Triton is imported, and would then hold for the whole process.
    """
    triton = pytest.importorskip("triton")
    with mock.patch.dict(kernel_check.verdicts, clear=True):
        if device == "cuda":
            yield
            return
        from triton.runtime import interpreter

        from mmseg_vbll.functional.kernels import launch

        def call(function, *args, **kwargs):
            return interpreter.InterpretedFunction(function.fn).rewrite()(*args, **kwargs)

        def run(kernel, *args, **kwargs):
            # For the functions of Triton's own library, such as `sum`.
            patches = interpreter._patch_lang(triton.language.sum.fn)
            try:
                with np.errstate(all="ignore"):
                    interpreter.InterpretedFunction(kernel.fn).run(*args, **kwargs)
            finally:
                patches.restore()

        with (
            mock.patch.multiple(triton.JITFunction, run=run, __call__=call),
            # The interpreter's time goes by the number of programs.
            mock.patch.object(launch, "_PROGRAM_LOGITS", program_logits),
            mock.patch.object(encoder_decoder, "can_run_kernels", lambda weight: True),
        ):
            yield


@contextmanager
def compiling(capability):
    """Compile each kernel that is called for this NVIDIA architecture, and run none. Yields the binaries."""
    triton = pytest.importorskip("triton")
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    card = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    binaries, run = [], triton.JITFunction.run

    def only_compile(*args, warmup, **kwargs):
        binaries.append(run(*args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.runtime.driver, "_active", card),
        mock.patch.object(triton.JITFunction, "run", only_compile),
    ):
        yield binaries
