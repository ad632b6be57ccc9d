"""The process environment: threads, garbage collection, the recipe directory and the compute device."""

import gc
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from voxmood.errors import UserError, print_message, suggest_name

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]  # `map`, or a threaded equivalent
_DEVICES = ("auto", "cpu", "cuda")
_warn_once = cache(print_message)


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def create_thread_map(threads: int) -> Iterator[Mapper]:
    """Yield a `map` that runs on `threads` threads, since NumPy's elementwise operations use only one core.

    Results keep their order, so that sums do not depend on `threads`. At most `threads` + 1 items are pending.
    """
    if threads <= 1:
        yield map
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    from threadpoolctl import threadpool_limits

    def map_in_order(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        pending: deque[Future] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
        yield map_in_order


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Collect garbage rarely: a short command would spend much of its time traversing its imports and tables."""
    gc.set_threshold(50_000)
    try:
        yield
    finally:
        gc.freeze()  # the final collection, at exit, then has no objects to traverse


def get_bundled_recipe_root() -> Path:
    """Return the recipe directory inside the installed package or, in a source checkout, the checkout's root."""
    package = Path(__file__).parent
    return package / "recipe" if (package / "recipe").is_dir() else package.parents[1]


def get_recipe_root() -> Path:
    """Return the directory of the recipe whose script is running, or else the bundled recipe's."""
    return Path(os.environ.get("VOXMOOD_ROOT", get_bundled_recipe_root()))


def resolve_device(name: str) -> str:
    """Return 'cpu' or 'cuda'; 'auto' selects the GPU if it works. The `name` 'cpu' does not import torch.

    Testing the GPU initialises CUDA, so call this in the process that will compute, and never before a fork.
    """
    if name not in _DEVICES:
        raise UserError(f"unknown device '{name}'. {suggest_name(name, _DEVICES)}")
    if name == "cpu":
        return name
    import torch

    if not torch.cuda.is_available():
        if name == "cuda":
            remedy = "Use --device cpu, or a CUDA build of torch on a machine with a GPU."
            raise UserError(f"device is cuda, but torch {torch.__version__} finds no GPU. {remedy}")
        return "cpu"
    if (error := _get_gpu_error()) is None:
        return "cuda"
    if name == "cuda":
        raise UserError(f"device is cuda, but {error} Or use --device cpu.")
    _warn_once(f"warning: using the CPU, because {error}")
    return "cpu"


@cache
def _get_gpu_error() -> str | None:
    """Return why torch cannot compute on the visible GPU, with the remedy, or None if it can."""
    import torch

    gpu = "the GPU"
    try:
        with warnings.catch_warnings(action="ignore"):  # torch's warning about an unsupported GPU is very long
            gpu = f"the {torch.cuda.get_device_name()}"
            _run_kernels("cuda")
    except Exception as error:  # initialising CUDA raises RuntimeError, AssertionError or DeferredCudaCallError
        cause = str(error).strip().partition("\n")[0]
        return (
            f"torch {torch.__version__} can't compute on {gpu} ({cause}). If the GPU is busy or full, free it; "
            "otherwise install a build of torch that supports it and its driver."
        )
    return None


def _run_kernels(device: str) -> None:
    """Run one kernel each of torch, cuBLAS and cuDNN, which support different GPUs, and wait for the result."""
    import torch

    ones = torch.ones(1, 1, 4, 4, device=device)
    torch.nn.functional.conv2d(ones @ ones, ones).item()


def has_bfloat16(device: str) -> bool:
    """Return whether `device` is a CPU with native bfloat16 multiplication. Other CPUs emulate it, very slowly."""
    import torch

    return device == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
