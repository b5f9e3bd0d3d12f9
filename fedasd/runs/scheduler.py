"""Distribution of a sweep's tasks among executors. The assignment does not affect any result."""

from collections import deque
from dataclasses import dataclass, field
from itertools import groupby
from threading import Condition

from fedasd.engines.base import WorkerLostError
from fedasd.errors import FedasdError
from fedasd.runs.executors import PointExecutor
from fedasd.runs.progress import Progress
from fedasd.runs.simulator import get_pooling_key
from fedasd.runs.writer import RunWriter
from fedasd.storage import Arrays
from fedasd.study import Study

MAX_WORKER_LOSS_COUNT = 3  # for one task
WAIT_TIMEOUT_SECONDS = 1.0  # on Windows, Ctrl-C cannot interrupt a wait without a timeout

NumberedStudy = tuple[int, Study]  # (point number, settings)


class SweepCancelledError(Exception):
    """Raised in an executor's thread after another thread has cancelled the sweep."""


@dataclass
class SweepTask:
    """Either the computation of pooled results, or consecutive points that depend on them.

    The points of one task share an exact reference, which their executor computes once.
    """

    pooling_key: str
    study: Study
    points: deque[NumberedStudy] = field(default_factory=deque)  # empty for a pooling task
    worker_loss_count: int = 0


class SweepScheduler:
    """A thread-safe queue of the tasks that no earlier attempt has finished."""

    def __init__(self, studies: tuple[Study, ...], writer: RunWriter, progress: Progress) -> None:
        self._writer, self._progress, self._condition = writer, progress, Condition()
        pending_points = [
            (point_number, study)
            for point_number, study in enumerate(studies, 1)
            if not writer.has_point(point_number)
        ]
        self.pending_studies = [study for _, study in pending_points]
        self._queued_tasks = _build_tasks(pending_points)
        self._unfinished_task_count = len(self._queued_tasks)
        self._pooled_results: dict[str, Arrays] = {}  # by pooling key
        self._error: BaseException | None = None
        progress.set_point_count(len(studies), len(studies) - len(pending_points))

    @property
    def is_done(self) -> bool:
        """Whether every task is finished, or the sweep is cancelled."""
        return not self._unfinished_task_count or self._error is not None

    def run_tasks(self, executor: PointExecutor) -> None:
        """Run tasks on `executor` until done. On `WorkerLostError`, requeue the task and raise."""
        while task := self._acquire_task():
            try:
                self._execute_task(task, executor)
            except WorkerLostError as error:
                self._requeue_task(task, error)
                raise
            with self._condition:
                self._unfinished_task_count -= 1
                self._condition.notify_all()

    def cancel_tasks(self, error: BaseException | None = None) -> None:
        """Stop each executor at its next progress report. Only the first `error` is kept."""
        with self._condition:
            if self._error is None:
                self._error = error or SweepCancelledError()
            self._condition.notify_all()

    def wait_until_done(self) -> None:
        """Block until every task is finished, or raise the error that cancelled the sweep."""
        with self._condition:
            while not self.is_done:
                self._condition.wait(WAIT_TIMEOUT_SECONDS)
        self._raise_if_cancelled()

    def _acquire_task(self) -> SweepTask | None:
        """Block until a task's dependency is met and dequeue it, or return None when done."""
        with self._condition:
            while not self.is_done:
                for index, task in enumerate(self._queued_tasks):
                    if not task.points or task.pooling_key in self._pooled_results:
                        return self._queued_tasks.pop(index)
                self._condition.wait(WAIT_TIMEOUT_SECONDS)
        return None

    def _execute_task(self, task: SweepTask, executor: PointExecutor) -> None:
        if not task.points:
            self._progress.report_status("training on the pooled rows")
            self._pooled_results[task.pooling_key] = executor.compute_pooled_results(task.study)
        pooled_results = self._pooled_results[task.pooling_key]
        while task.points:
            point_number, study = task.points[0]
            progress = self._progress.track_point(study, point_number, self._raise_if_cancelled)
            checkpoints = self._writer.open_checkpoints(point_number)
            result = executor.run_point(study, pooled_results, checkpoints, progress)
            self._writer.save_point(point_number, study, *result)
            progress.report_completion()
            task.points.popleft()
            del result  # frees the model before the next point's clients are created

    def _requeue_task(self, task: SweepTask, error: WorkerLostError) -> None:
        task.worker_loss_count += 1
        if task.worker_loss_count >= MAX_WORKER_LOSS_COUNT:
            self.cancel_tasks(
                FedasdError(
                    f"{error} This happened {MAX_WORKER_LOSS_COUNT} times at one sweep point, "
                    "which may need more memory than a worker has. Run the same command to "
                    "resume."
                )
            )
        with self._condition:
            self._queued_tasks.insert(0, task)
            self._condition.notify_all()

    def _raise_if_cancelled(self) -> None:
        if self._error is not None:
            raise self._error


def _build_tasks(points: list[NumberedStudy]) -> list[SweepTask]:
    """Return the tasks in sweep order, with each pooling task before its first dependent."""
    tasks, pooling_keys = [], set[str]()
    for _, group in groupby(points, key=lambda point: point[1].exact_reference_key):
        task_points = deque(group)
        _, study = task_points[0]
        if (pooling_key := get_pooling_key(study)) not in pooling_keys:
            pooling_keys.add(pooling_key)
            tasks.append(SweepTask(pooling_key, study))
        tasks.append(SweepTask(pooling_key, study, task_points))
    return tasks
