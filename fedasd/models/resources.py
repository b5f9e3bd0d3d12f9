"""The cores, threads, GPU and heap memory that this process uses for a study."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

from fedasd import models
from fedasd.cohort import Cohort, Layout
from fedasd.study import Study

LARGE_MODEL_WEIGHT_COUNT = 2**22  # from this size on, sites run sequentially to bound memory
MIN_THREADED_SITE_CELLS = 50_000  # below this, dispatching to a thread costs more than the work
MAX_THREAD_COUNT = 8
MMAP_THRESHOLD_BYTES = 31 * 2**20  # glibc raises its threshold to at most 32 MiB

_max_core_count = sys.maxsize


def has_large_model(study: Study, layout: Layout) -> bool:
    """Return whether the model is so large that its fits must run sequentially to bound memory."""
    return models.build_learner(study, layout).weight_count >= LARGE_MODEL_WEIGHT_COUNT


def get_core_count() -> int:
    """Return the number of cores that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count()
    return min(core_count or 1, _max_core_count)


def limit_cores(max_core_count: int) -> None:
    """Cap `get_core_count` at `max_core_count`, in a worker that shares the machine."""
    global _max_core_count
    _max_core_count = max_core_count


def get_device_notes(study: Study) -> tuple[str, ...]:
    """Return the notes about the device on which this process would train the study's networks."""
    if not study.uses_torch:
        return ()
    from fedasd.models import devices

    return devices.get_device_notes(study.model.device)


def uses_gpu(study: Study) -> bool:
    """Return whether this process would train any of the study's networks on a GPU."""
    if not study.uses_torch:
        return False
    from fedasd.models import devices

    return devices.uses_accelerator(study.model.device)


def release_freed_memory() -> None:
    """Return freed pages to the system. glibc keeps them in arenas that other threads don't use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def raise_mmap_threshold() -> None:
    """Allocate and free one large block, which raises glibc's dynamic mmap threshold.

    glibc then reuses its heap for smaller blocks. Until then it maps new pages for each of a step's
    temporary arrays, and the page faults take a third of the step.
    """
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)


def choose_thread_count(study: Study, cohort: Cohort, site_count: int) -> int:
    """Return how many of `site_count` sites like `cohort` to train concurrently.

    numpy and PyTorch release the GIL. With fewer than three sites per core, every site gets a
    thread, since three sites on two threads would leave a core idle.
    """
    if uses_gpu(study):
        return 1
    if study.is_network:
        benefits_from_threads = not has_large_model(study, cohort.layout)
    else:
        models_per_fold = study.candidate_count * (
            1 + study.inner_fold_count
        )  # each scores every row
        cell_count = len(cohort) * (cohort.layout.width + 3 * models_per_fold)
        benefits_from_threads = cell_count > MIN_THREADED_SITE_CELLS and not study.augment.samples
    core_count = get_core_count()
    if not benefits_from_threads or core_count == 1:
        return 1
    return min(site_count if site_count < 3 * core_count else core_count, MAX_THREAD_COUNT)


@contextmanager
def use_single_thread(studies: Iterable[Study] = ()) -> Iterator[None]:
    """Limit BLAS and PyTorch to one thread per operation, and restore their settings on exit.

    Sites run in parallel instead. A small product is many times slower when it is split over busy
    cores, and a single thread makes sums round identically on every engine.
    """
    raise_mmap_threshold()
    with ExitStack() as stack:
        if any(study.uses_torch for study in studies):
            from fedasd.models import devices

            stack.enter_context(devices.preserve_torch_settings())
        stack.enter_context(_get_thread_controller(len(sys.modules)).limit(limits=1))
        yield


@lru_cache(maxsize=1)
def _get_thread_controller(module_count: int) -> ThreadpoolController:
    """Scan the loaded libraries, again only after an import has changed `module_count`."""
    return ThreadpoolController()
