"""The executors of sweep tasks: this process, or a worker subprocess or Ray actor."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any, Protocol

from fedasd.analyses.analysis import load_analysis
from fedasd.engines.base import Engine, Worker, call_in_worker
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.models.resources import limit_cores, use_single_thread
from fedasd.plugins import Plugins
from fedasd.runs import tables
from fedasd.runs.checkpoints import BufferedStore, CheckpointOutbox
from fedasd.runs.progress import PointProgress, Progress
from fedasd.runs.simulator import PointResult, Simulator
from fedasd.storage import Arrays, DirectoryStore
from fedasd.study import Study

POLL_INTERVAL_SECONDS = 1.0


class PointExecutor(Protocol):
    """Executes one sweep task at a time, in this process or in a worker."""

    def compute_pooled_results(self, study: Study) -> Arrays:
        """Execute `Simulator.compute_pooled_results`."""

    def run_point(
        self,
        study: Study,
        pooled_results: Arrays,
        checkpoints: DirectoryStore,
        progress: PointProgress,
    ) -> PointResult:
        """Execute `Simulator.run_point`, resuming from `checkpoints` and writing to them."""


@dataclass(frozen=True)
class LocalExecutor:
    """The `PointExecutor` that runs the coordinator in this process, and clients on `engine`."""

    simulator: Simulator
    engine: Engine

    def compute_pooled_results(self, study: Study) -> Arrays:
        return self.simulator.compute_pooled_results(study)

    def run_point(
        self,
        study: Study,
        pooled_results: Arrays,
        checkpoints: DirectoryStore,
        progress: PointProgress,
    ) -> PointResult:
        with BufferedStore(checkpoints) as buffer:
            return self.simulator.run_point(study, pooled_results, self.engine, buffer, progress)


class RemoteExecutor:
    """The `PointExecutor` that runs in a `Worker`, which needs no access to the run directory."""

    def __init__(self, worker: Worker, simulator: Simulator, study: Study, core_count: int) -> None:
        """Send `simulator` to `worker`, and wait until it has imported what `study` needs."""
        self._worker, self._plugins = worker, study.plugins
        self._call_session(WorkerSession.load_simulator, simulator, study, core_count)

    def compute_pooled_results(self, study: Study) -> Arrays:
        return self._call_session(WorkerSession.compute_pooled_results, study)

    def run_point(
        self,
        study: Study,
        pooled_results: Arrays,
        checkpoints: DirectoryStore,
        progress: PointProgress,
    ) -> PointResult:
        status: WorkerStatus = self._call_session(
            WorkerSession.start_point, study, pooled_results, checkpoints.load_entries()
        )
        while status.result is None:
            for key, arrays in status.new_checkpoints.items():
                checkpoints.put(key, arrays)
            progress.report_status(*status.progress)
            status = self._call_session(WorkerSession.poll_status)
        point, model = status.result
        return point, model and replace(model, study=study)  # restores the plug-ins

    def _call_session(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return call_in_worker(self._worker, self._plugins, _dispatch_call, method, *arguments)


@dataclass(frozen=True)
class WorkerStatus:
    """A worker's reply to one poll."""

    new_checkpoints: dict[str, Arrays]
    progress: tuple[str, float]  # (status message, completed fraction)
    result: PointResult | None  # None while the point is running


class WorkerSession:
    """The worker's side of `RemoteExecutor`. A point runs in a thread, so that it can be polled."""

    def load_simulator(self, simulator: Simulator, study: Study, core_count: int) -> None:
        """Configure this process, store `simulator`, and import the analysis of `study`."""
        gc.set_threshold(100_000)  # as in `cli.main`
        limit_cores(core_count)
        self._simulator, self._thread_pool = simulator, ThreadPoolExecutor(1)
        with use_single_thread([study]):
            load_analysis(study)

    def compute_pooled_results(self, study: Study) -> Arrays:
        """Execute `Simulator.compute_pooled_results` synchronously."""
        with use_single_thread([study]):
            return self._simulator.compute_pooled_results(study)

    def start_point(
        self, study: Study, pooled_results: Arrays, previous_checkpoints: dict[str, Arrays]
    ) -> WorkerStatus:
        """Start the point in the background, and poll it once."""
        self._outbox, self._progress = CheckpointOutbox(previous_checkpoints), ("", 0.0)
        self._future: Future[PointResult] = self._thread_pool.submit(
            self._run_point, study, pooled_results
        )
        return self.poll_status()

    def poll_status(self) -> WorkerStatus:
        """Wait up to `POLL_INTERVAL_SECONDS` for the point to finish, and return its status."""
        if wait([self._future], POLL_INTERVAL_SECONDS).done:
            return WorkerStatus({}, self._progress, self._future.result())
        return WorkerStatus(self._outbox.collect_entries(), self._progress, None)

    def _run_point(self, study: Study, pooled_results: Arrays) -> PointResult:
        progress = Progress(self._record_progress).track_point(study)
        with use_single_thread([study]):
            point, model = self._simulator.run_point(
                study, pooled_results, EmbeddedEngine(), BufferedStore(self._outbox), progress
            )
        if model:  # the caller has the plug-ins, so they need not be serialized again
            model = replace(model, study=study.attach_plugins(Plugins()))
        return tables.convert_to_json(point), model

    def _record_progress(self, message: str, fraction: float) -> None:
        self._progress = message, fraction


_session = WorkerSession()  # one for each worker process; it keeps its state between calls


def _dispatch_call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_session, *arguments)
