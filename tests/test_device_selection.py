"""Selection of the CPU or a GPU, with a mocked GPU."""

import warnings
from functools import cache

import pytest
import torch

from voxmood import runtime
from voxmood.errors import UserError


@pytest.fixture
def visible_gpu(monkeypatch):
    """Mock a visible V100 whose test kernels run on the CPU."""
    run_kernels = runtime._run_kernels
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla V100")
    monkeypatch.setattr(runtime, "_run_kernels", lambda device: run_kernels("cpu"))
    for name in ("_get_gpu_error", "_warn_once"):  # reset the caches
        monkeypatch.setattr(runtime, name, cache(getattr(runtime, name).__wrapped__))


def test_resolve_device_selects_working_gpu_without_warning(visible_gpu, capsys):
    assert [runtime.resolve_device(name) for name in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]
    assert not capsys.readouterr().err


def test_resolve_device_falls_back_to_cpu_without_gpu(visible_gpu, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert runtime.resolve_device("auto") == "cpu"
    assert not capsys.readouterr().err
    with pytest.raises(UserError, match=r"finds no GPU.*--device cpu"):
        runtime.resolve_device("cuda")


def test_resolve_device_rejects_unknown_name():
    with pytest.raises(UserError, match="unknown device"):
        runtime.resolve_device("gpu")


@pytest.mark.parametrize(
    ("failing_function", "error", "gpu"),
    [
        ("torch.ones", torch.AcceleratorError("CUDA error: no kernel image is available\nCUDA kernel errors"), "V100"),
        ("torch.ones", torch.OutOfMemoryError("CUDA out of memory"), "V100"),
        ("torch.nn.functional.conv2d", RuntimeError("cuDNN error: CUDNN_STATUS_ARCH_MISMATCH"), "V100"),
        ("torch.cuda.get_device_name", torch.cuda.DeferredCudaCallError("CUDA call failed lazily"), "the GPU"),
    ],
)
def test_resolve_device_warns_once_about_failing_gpu(
    failing_function, error, gpu, visible_gpu, monkeypatch, capsys, recwarn
):
    def raise_error(*args, **kwargs):
        warnings.warn("this GPU is not compatible with the current PyTorch installation", stacklevel=1)
        raise error

    monkeypatch.setattr(failing_function, raise_error)
    explanation = f"{gpu} ({str(error).splitlines()[0]})"
    assert [runtime.resolve_device("auto") for _ in range(3)] == ["cpu"] * 3
    (line,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in line and explanation in line
    with pytest.raises(UserError, match="--device cpu") as exception_info:
        runtime.resolve_device("cuda")
    assert explanation in str(exception_info.value)
    assert not recwarn
