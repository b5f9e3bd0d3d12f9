"""Device selection, and the PyTorch settings that make results deterministic."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import RLock, local

import torch
import torch.utils.deterministic

from fedasd.errors import RequestRejectedError

NO_GPU = "PyTorch finds no GPU"
UNSUPPORTED_GPU = "this build of PyTorch does not support the GPU"
NO_MPS = "PyTorch finds no Metal device"
# cuBLAS reads this once, before its first call. Without it, matrix products are nondeterministic.
CUBLAS_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG", ":4096:8"
# (owner, attribute, value). TF32 is off so that results agree with the CPU's.
CUDA_SETTINGS = (
    (torch.backends.cudnn, "benchmark", False),
    (torch.backends.cudnn, "deterministic", True),
    (torch.backends.cudnn.conv, "fp32_precision", "ieee"),  # type: ignore[attr-defined]
    (torch.backends.cudnn.rnn, "fp32_precision", "ieee"),
    (torch.utils.deterministic, "fill_uninitialized_memory", False),
)

_generator_lock = RLock()
_thread_state = local()


def resolve_device(setting: str) -> torch.device:
    """Return the device that `model.device = setting` selects on this machine."""
    if error := find_device_error(setting):
        if setting != "auto":
            raise RequestRejectedError(
                f"model.device is {setting!r}, but {error}. Set it to 'auto'."
            )
        return torch.device("cpu")
    return _get_requested_device(setting)


def uses_accelerator(setting: str) -> bool:
    """Return whether `model.device = setting` selects a GPU that is usable on this machine."""
    return not find_device_error(setting) and is_accelerator(_get_requested_device(setting))


def _get_requested_device(setting: str) -> torch.device:
    return torch.device("cuda" if setting == "auto" else setting)


def select_device(setting: str) -> torch.device:
    """Return `resolve_device(setting)`, and configure this thread for deterministic results."""
    # Setting the count discards oneDNN's kernels, so it is not repeated. `get_num_threads` alone
    # cannot decide that: it reports OpenMP's count, and MKL keeps one of its own.
    if torch.get_num_threads() != 1 or not getattr(_thread_state, "is_limited", False):
        torch.set_num_threads(1)
        _thread_state.is_limited = True
    if (device := resolve_device(setting)).type == "cuda":
        for owner, attribute, value in CUDA_SETTINGS:
            setattr(owner, attribute, value)
        # A plug-in's layer that has no deterministic kernel still runs, with PyTorch's warning.
        torch.set_deterministic_debug_mode("warn")
    return device


def is_accelerator(device: torch.device) -> bool:
    """Return whether kernel launches dominate small steps on `device`, which favours batching."""
    return device.type != "cpu"


def find_device_error(setting: str) -> str | None:
    """Return why the GPU that `model.device = setting` requests is unusable, or None."""
    if setting == "mps":
        return None if torch.backends.mps.is_available() else NO_MPS
    return None if setting == "cpu" else find_cuda_error()


@cache
def find_cuda_error() -> str | None:
    """Return why CUDA is unusable. A build without the GPU's kernels fails only when one runs."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return UNSUPPORTED_GPU if Path("/dev/nvidiactl").exists() else NO_GPU
        os.environ.setdefault(*CUBLAS_WORKSPACE)
        try:
            ones = torch.ones(2, 2, device="cuda")
            (ones @ ones).relu().sum().item()
        except (RuntimeError, AssertionError):
            return UNSUPPORTED_GPU
    return None


def get_device_notes(setting: str) -> tuple[str, ...]:
    """Return a note if `setting` is "auto" and the installed GPU is unusable."""
    is_skipped = setting == "auto" and find_cuda_error() == UNSUPPORTED_GPU
    return (f"Networks train on the CPU, since {UNSUPPORTED_GPU}.",) if is_skipped else ()


@contextmanager
def preserve_torch_settings() -> Iterator[None]:
    """Restore on exit every setting that `select_device` changes."""
    thread_count, debug_mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    original_values = [(owner, name, getattr(owner, name)) for owner, name, _ in CUDA_SETTINGS]
    _thread_state.is_limited = False
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        _thread_state.is_limited = False
        torch.set_deterministic_debug_mode(debug_mode)
        for owner, name, value in original_values:
            if getattr(owner, name) != value:
                setattr(owner, name, value)


@contextmanager
def seed_global_generator(seed: int) -> Iterator[None]:
    """Seed the CPU generator that layers draw their initial weights from, one thread at a time."""
    with _generator_lock, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def report_out_of_memory() -> Iterator[None]:
    """Convert the device's out-of-memory error into one that names the settings to change."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise RequestRejectedError(
            "the GPU is out of memory. Lower model.scale, augment.scale or training.batch, or set "
            "model.device to 'cpu'."
        ) from None
