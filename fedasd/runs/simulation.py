"""Simulation of a sweep on data that is all on one machine."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from fedasd.data import partition
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import DataIssue
from fedasd.engines.base import Engine
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.errors import FedasdError
from fedasd.models.adjustment import SiteEffects
from fedasd.models.resources import use_single_thread
from fedasd.runs.harmonization import select_site_effects
from fedasd.runs.input_validation import validate_inputs
from fedasd.runs.inputs import Inputs, get_dataset_key
from fedasd.runs.model_file import SavedModel
from fedasd.runs.progress import Progress
from fedasd.runs.run_directory import RunDirectory
from fedasd.runs.scheduler import SweepScheduler
from fedasd.runs.simulator import Simulator
from fedasd.runs.worker_pool import run_points
from fedasd.runs.writer import RunWriter
from fedasd.statistics.census import Census
from fedasd.statistics.site_consistency import require_consistent_sites
from fedasd.storage import hash_arrays
from fedasd.training.memory import require_memory


class Simulation:
    """A sweep and its usable rows. The constructor validates them before any engine starts."""

    def __init__(self, inputs: Inputs) -> None:
        self._sweep = inputs.sweep
        datasets = {key: dataset.drop_excluded_rows() for key, dataset in inputs.datasets.items()}
        model = SavedModel.from_file(path) if (path := inputs.sweep.model_file) else None
        site_effects: SiteEffects = {}
        if model:
            datasets = {
                key: validate_inputs(model, dataset).drop_excluded_rows()
                for key, dataset in datasets.items()
            }
            source_name = inputs.sources[0].name if len(inputs.sources) == 1 else None
            for dataset in datasets.values():
                site_effects |= select_site_effects(model, dataset.cohort, source_name)
        self.simulator = Simulator(datasets, model, site_effects)
        origin = inputs.sources[0].origin
        for key, study in {get_dataset_key(study): study for study in self._sweep.points}.items():
            census = Census.from_cohort(study, datasets[key].cohort, datasets[key].diagnostics)
            census.require_label_variation(origin)
            require_consistent_sites(study, datasets[key].cohort)
        for study in self._sweep.points:
            cohort = datasets[get_dataset_key(study)].cohort
            require_memory(study, cohort.layout, partition.count_clients(cohort, study, origin))

    def run_sweep(
        self,
        engine_context: AbstractContextManager[Engine],
        output_directory: str | Path | None,
        include_report: bool,
        progress: Progress,
        max_worker_count: int | None = None,
    ) -> RunDirectory:
        """Start the engine, run every unfinished point, and write the run directory."""
        datasets = self.simulator.datasets.values()
        checksums = list(dict.fromkeys(dataset.checksum for dataset in datasets))
        dataset_identities = [_get_dataset_identity(dataset) for dataset in datasets]
        writer = RunWriter(output_directory, self._sweep, checksums, dataset_identities)
        with writer.lock_directory(), use_single_thread(self._sweep.points):
            self.simulator.site_checkpoints = writer.open_site_checkpoints()
            with engine_context as engine:
                scheduler = SweepScheduler(self._sweep.points, writer, progress)
                run_points(scheduler, self.simulator, engine, max_worker_count)
            return writer.publish_results(include_report, progress)


def select_engine(engine: str | Engine) -> AbstractContextManager[Engine]:
    """Return a context manager that starts the named engine, or yields an existing one."""
    if not isinstance(engine, str):
        return nullcontext(engine)
    if engine == "embedded":
        return nullcontext(EmbeddedEngine())
    if engine == "ray":
        from fedasd.engines.ray import start_ray_engine

        return start_ray_engine()
    raise FedasdError(f"--engine {engine}: expected 'embedded' or 'ray'.")


def _get_dataset_identity(dataset: Dataset) -> list[Any]:
    """Return, as JSON, what affects the results but not the checksum, such as site assignments."""
    cohort = dataset.cohort
    return [
        cohort.site_names,
        cohort.layout.to_json(),
        dataset.diagnostics.warnings,
        bool(dataset.diagnostics.issue_counts.get(DataIssue.GENERATED_ROWS)),
        hash_arrays({"outcome": cohort.outcome, "groups": cohort.groups, "sites": cohort.sites}),
    ]
