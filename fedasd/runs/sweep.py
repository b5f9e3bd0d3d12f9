"""Sequential execution of a sweep across deployed centres."""

from collections.abc import Callable

from fedasd.runs.api import Run
from fedasd.runs.point import Connection, run_study
from fedasd.runs.progress import Progress
from fedasd.runs.writer import RunWriter
from fedasd.study import Study
from fedasd.study.files import Sweep


def run_sweep(
    sweep: Sweep, connect: Callable[[Study], Connection], writer: RunWriter, progress: Progress
) -> None:
    """Run and save each point of `sweep` that no earlier attempt has finished."""
    progress.set_point_count(len(sweep.points))
    for point_number, study in enumerate(sweep.points, 1):
        point_progress = progress.track_point(study, point_number)
        if not writer.has_point(point_number):
            connection = connect(study)
            connection.federation.on_exchange = point_progress.report_query
            resolved_study = study.replace_settings(data=connection.inferred_settings)
            checkpoints = writer.open_checkpoints(point_number)
            point, model = run_study(resolved_study, connection, checkpoints)
            writer.save_point(point_number, resolved_study, point, model)
            del connection, model  # frees the model before the next point allocates its own
        point_progress.report_completion()


def finalize_run(writer: RunWriter, include_report: bool, progress: Progress) -> Run:
    """Publish the results of `writer`, and open them as a `Run`."""
    run_directory = writer.publish_results(include_report, progress)
    return Run(run_directory.folder, run_directory.plugins)
