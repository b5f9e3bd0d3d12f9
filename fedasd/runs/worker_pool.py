"""Selection of the executors for a sweep, and supervision of their workers."""

from collections.abc import Callable
from contextlib import closing, suppress
from threading import Thread

import psutil

from fedasd.engines.base import Engine, Worker, WorkerLostError
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.engines.process import SubprocessWorker
from fedasd.engines.ray import RayEngine
from fedasd.errors import FedasdError
from fedasd.models.resources import get_core_count, has_large_model, uses_gpu
from fedasd.runs.executors import LocalExecutor, RemoteExecutor
from fedasd.runs.scheduler import SweepScheduler
from fedasd.runs.simulator import Simulator
from fedasd.study import Study
from fedasd.training.memory import estimate_training_bytes

PROCESS_BYTES = 3 * 10**8
TORCH_BYTES = 3 * 10**8
FEATURE_COPY_COUNT = 6  # for serialization, deserialization, partitioning and computation
MAX_START_ATTEMPT_COUNT = 3
JOIN_TIMEOUT_SECONDS = 5.0

WorkerFactory = Callable[[], Worker]


def run_points(
    scheduler: SweepScheduler, simulator: Simulator, engine: Engine, max_worker_count: int | None
) -> None:
    """Run all of the scheduler's tasks, at most `max_worker_count` of them in parallel."""
    studies = scheduler.pending_studies
    executor_count = min(max_worker_count or len(studies), len(studies))
    # Points with a large model run sequentially, so that peak memory is that of one point.
    is_parallel = executor_count > 1 and not any(
        study.is_network and has_large_model(study, simulator.get_layout(study))
        for study in studies
    )
    memory_bytes = _estimate_worker_bytes(studies, simulator) if is_parallel else 0
    with closing(WorkerPool(scheduler, simulator)) as pool:
        if (
            is_parallel
            and isinstance(engine, RayEngine)
            and _should_distribute_points(engine, studies, memory_bytes)
        ):
            for worker in engine.start_workers(studies, memory_bytes, executor_count):
                pool.add_worker(
                    worker, 1, lambda: engine.start_workers(studies, memory_bytes, 1)[0]
                )
        else:
            if (
                is_parallel
                and isinstance(engine, EmbeddedEngine)
                and _can_use_subprocesses(studies)
            ):
                _start_subprocesses(pool, executor_count, memory_bytes)
            while not scheduler.is_done:
                with suppress(WorkerLostError):  # the engine lost an actor that holds clients
                    scheduler.run_tasks(LocalExecutor(simulator, engine))
        scheduler.wait_until_done()


class WorkerPool:
    """Workers, each with a thread in this process that runs the scheduler's tasks on it."""

    def __init__(self, scheduler: SweepScheduler, simulator: Simulator) -> None:
        self._scheduler = scheduler
        self._simulator = simulator.copy_for_worker()  # this process keeps using the original
        self._workers: list[Worker] = []
        self._threads: list[Thread] = []
        self._failed_replacement_count = 0

    def add_worker(
        self, worker: Worker, core_count: int, start_replacement: WorkerFactory | None = None
    ) -> None:
        """Run tasks on `worker`. If it is lost without a replacement, other executors take them."""
        arguments = worker, core_count, start_replacement
        thread = Thread(target=self._supervise_worker, args=arguments, daemon=True)
        self._workers.append(worker)
        self._threads.append(thread)
        thread.start()

    def close(self) -> None:
        """Cancel any remaining tasks, terminate the workers, and wait for pending writes."""
        self._scheduler.cancel_tasks()
        for worker in self._workers:
            worker.close()
        for thread in self._threads:
            thread.join(JOIN_TIMEOUT_SECONDS)

    def _supervise_worker(
        self, worker: Worker, core_count: int, start_replacement: WorkerFactory | None
    ) -> None:
        scheduler, start_attempt_count = self._scheduler, 0
        try:
            while start_attempt_count < MAX_START_ATTEMPT_COUNT:
                start_attempt_count += 1
                with suppress(WorkerLostError):
                    study = scheduler.pending_studies[0]
                    executor = RemoteExecutor(worker, self._simulator, study, core_count)
                    start_attempt_count = 0
                    scheduler.run_tasks(executor)
                if scheduler.is_done or start_replacement is None:
                    return
                if (replacement := self._replace_worker(start_replacement)) is None:
                    return
                worker = replacement
            raise FedasdError(
                f"{MAX_START_ATTEMPT_COUNT} Ray workers in a row died while loading the data. "
                "Give the cluster's nodes more memory."
            )
        except BaseException as error:
            scheduler.cancel_tasks(error)

    def _replace_worker(self, start_replacement: WorkerFactory) -> Worker | None:
        """Start a worker. If none is available, return None, or raise if no other remains."""
        try:
            worker = start_replacement()
        except FedasdError:
            self._failed_replacement_count += 1
            if self._failed_replacement_count == len(self._threads):
                raise
            return None
        self._workers.append(worker)
        if self._scheduler.is_done:  # the pool may have been closed in the meantime
            worker.close()
        return worker


def _start_subprocesses(pool: WorkerPool, executor_count: int, memory_bytes: int) -> None:
    """Add as many subprocesses as cores and memory allow. This process is one of the executors."""
    core_count = get_core_count()
    process_count = min(
        executor_count, core_count, psutil.virtual_memory().available // memory_bytes
    )
    for _ in range(process_count - 1):
        pool.add_worker(SubprocessWorker(), max(2, core_count // process_count))


def _should_distribute_points(engine: RayEngine, studies: list[Study], memory_bytes: int) -> bool:
    """Return whether to give Ray's actors whole points instead of clients.

    When a network has fewer points than the cluster has slots, its clients use more of them.
    """
    slot_count = engine.count_worker_slots(studies, memory_bytes)
    uses_torch = any(study.uses_torch for study in studies)
    return slot_count > 1 and (len(studies) >= slot_count or not uses_torch)


def _can_use_subprocesses(studies: list[Study]) -> bool:
    """Return False for a GPU, and for function plug-ins, which may use this process's state."""
    return not (studies[0].plugins.has_functions or any(map(uses_gpu, studies)))


def _estimate_worker_bytes(studies: list[Study], simulator: Simulator) -> int:
    feature_bytes = sum(dataset.cohort.features.nbytes for dataset in simulator.datasets.values())
    training_bytes = [
        TORCH_BYTES + estimate_training_bytes(study, simulator.get_layout(study))
        for study in studies
        if study.uses_torch
    ]
    return PROCESS_BYTES + FEATURE_COPY_COUNT * feature_bytes + max(training_bytes, default=0)
