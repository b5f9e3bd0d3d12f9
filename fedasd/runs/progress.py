"""Progress reporting for a sweep, and the terminal's progress bar."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedasd.federation.query import Query
from fedasd.study import Study

ProgressCallback = Callable[[str, float], None]  # (status message, completed fraction)


class Progress:
    """Combines the progress of concurrent sweep points, and passes it to `on_update`."""

    def __init__(self, on_update: ProgressCallback = lambda message, fraction: None) -> None:
        self._on_update = on_update
        self._point_count, self._resumed_point_count = 1, 0
        self._point_fractions: dict[int, float] = {}

    def set_point_count(self, point_count: int, resumed_point_count: int = 0) -> None:
        """Set the size of the sweep, and the number of points that an earlier attempt finished."""
        self._point_count, self._resumed_point_count = point_count, resumed_point_count

    def report_status(
        self, message: str, fraction: float = 0.0, point_number: int | None = None
    ) -> None:
        """Report `message` and, if `point_number` is given, that point's completed `fraction`."""
        if point_number is not None:
            self._point_fractions[point_number] = fraction
            if self._point_count > 1:
                message = f"point {point_number} of {self._point_count}: {message}"
        fractions = list(self._point_fractions.values())  # a copy, since other threads add points
        self._on_update(message, (self._resumed_point_count + sum(fractions)) / self._point_count)

    def track_point(
        self,
        study: Study,
        point_number: int = 1,
        check_cancellation: Callable[[], None] = lambda: None,
    ) -> "PointProgress":
        """Return one point's reporter. `check_cancellation` may raise at any report to stop it."""
        return PointProgress(self, study, point_number, check_cancellation)


@dataclass
class PointProgress:
    """The progress reporter of one sweep point."""

    sweep_progress: Progress
    study: Study
    point_number: int
    check_cancellation: Callable[[], None]
    query_count: int = 0

    def report_status(self, message: str, fraction: float = 0.0) -> None:
        """Report `message` and the completed `fraction` of this point."""
        self.check_cancellation()
        self.sweep_progress.report_status(message, fraction, self.point_number)

    def report_query(self, query: Query) -> None:
        """Count `query`, and report the status from its `progress` hook, if it returns one."""
        self.query_count += 1
        if status := query.progress(self.study, self.query_count):
            self.report_status(*status)

    def report_completion(self) -> None:
        """Report that this point is complete."""
        self.sweep_progress.report_status("done", 1.0, self.point_number)


@contextmanager
def open_progress_bar() -> Iterator[Progress]:
    """Yield a `Progress` that draws a transient bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield Progress()
        return
    from rich import console, progress

    message_column = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TimeElapsedColumn(), message_column
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task_id = bar.add_task("", total=1)
        yield Progress(
            lambda message, fraction: bar.update(task_id, description=message, completed=fraction)
        )
