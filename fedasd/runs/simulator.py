"""Simulation of one sweep point: fold assignment, partitioning and the analysis."""

import secrets
from dataclasses import replace
from functools import partial

from fedasd.analyses.analysis import ExactReference, build_query_plan, load_analysis
from fedasd.analyses.document import Point
from fedasd.cohort import Layout
from fedasd.data import folds, partition
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics
from fedasd.engines.base import ClientSpec, Engine
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.errors import FedasdError
from fedasd.federation.aggregation import Federation
from fedasd.federation.masking import generate_key_pairs
from fedasd.federation.parameters import QueryScope
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.models.adjustment import SiteEffects
from fedasd.models.resources import get_device_notes
from fedasd.runs.inputs import get_dataset_key
from fedasd.runs.model_file import SavedModel
from fedasd.runs.point import Connection, open_session, run_study
from fedasd.runs.progress import PointProgress
from fedasd.statistics.site_consistency import get_confirmed_columns
from fedasd.storage import Arrays, NullStore, Store
from fedasd.study import Study
from fedasd.study.settings import FederationSettings

SINGLE_CLIENT_SETTINGS = FederationSettings(clients=1, alpha=1.0)

PointResult = tuple[Point, SavedModel | None]  # the point's run.json entry, and any model


def get_pooling_key(study: Study) -> str:
    """Return a key that is equal for points with the same pooled results."""
    # Feature skew depends on the partition, which otherwise has no effect on the pooled rows.
    skew_settings = study.federation.model_dump_json() if study.federation.feature_skew else ""
    pooled_study = study.replace_settings(federation=dict(SINGLE_CLIENT_SETTINGS))
    return f"{pooled_study.exact_reference_key} {skew_settings}"


class Simulator:
    """Runs sweep points on `datasets`, which hold all rows and are keyed by `get_dataset_key`."""

    def __init__(
        self,
        datasets: dict[str, Dataset],
        model: SavedModel | None = None,
        site_effects: SiteEffects | None = None,
    ) -> None:
        """Keep the `model` to validate, if any, and its `site_effects` by the data's site names."""
        self.datasets, self._model, self._site_effects = datasets, model, site_effects or {}
        self.site_checkpoints: Store = NullStore()  # for the sites' long fits
        self._exact_reference: ExactReference | None = None

    def copy_for_worker(self) -> "Simulator":
        """Return a picklable copy, with the same data and no running clients."""
        simulator = Simulator(self.datasets, self._model, self._site_effects)
        simulator.site_checkpoints = self.site_checkpoints
        return simulator

    def get_layout(self, study: Study) -> Layout:
        """Return the feature layout under the data settings of `study`."""
        return self.datasets[get_dataset_key(study)].cohort.layout

    def compute_pooled_results(self, study: Study) -> Arrays:
        """Run the analysis's `pool` hook on one site that holds all rows."""
        pooled_site = self._build_pooled_site(study)
        study = study.replace_settings(federation=dict(SINGLE_CLIENT_SETTINGS))
        return load_analysis(study).pool(replace(pooled_site, study=study))

    def run_point(
        self,
        study: Study,
        pooled_results: Arrays,
        engine: Engine,
        checkpoints: Store,
        progress: PointProgress,
    ) -> PointResult:
        """Start the clients on `engine` and execute `run_study`."""
        connection = self.connect_clients(study, pooled_results, engine)
        connection.federation.on_exchange = progress.report_query
        point, model = run_study(study, connection, checkpoints)
        model = model and model.add_sites(self.datasets[get_dataset_key(study)].cohort)
        return point | {"notes": [*point["notes"], *get_device_notes(study)]}, model

    def connect_clients(self, study: Study, pooled_results: Arrays, engine: Engine) -> Connection:
        """Partition the rows among the study's clients, and start the clients on `engine`."""
        pooled_site = replace(self._build_pooled_site(study), pooled=pooled_results)
        connection = Connection(
            _start_federation(pooled_site, engine),
            pooled_site.cohort.layout,
            real_site_count=len(folds.list_present_sites(pooled_site.cohort)),
            diagnostics=pooled_site.diagnostics,
            pooled_site=pooled_site,
            model=self._model,
        )
        load_reference = partial(self._load_exact_reference, pooled_site, connection)
        return replace(connection, load_exact_reference=load_reference)

    def _build_pooled_site(self, study: Study) -> Site:
        dataset = self.datasets[get_dataset_key(study)]
        present_sites = folds.list_present_sites(dataset.cohort)
        cohort, row_folds = folds.assign_folds(dataset.cohort, study, present_sites)
        if not len(row_folds.tested_folds):
            raise FedasdError(
                "Too few people or groups to hold any out for testing. Add more data."
            )
        cohort = partition.apply_feature_skew(cohort, study)
        return Site(
            "pooled",
            study,
            cohort,
            row_folds,
            dataset.diagnostics,
            checkpoints=self.site_checkpoints,
            site_effects=self._site_effects,
        )

    def _load_exact_reference(self, pooled_site: Site, connection: Connection) -> ExactReference:
        """Return non-private clients, cached for consecutive points that differ in `privacy`."""
        study = pooled_site.study.disable_privacy()
        reference = self._exact_reference
        if reference is None or reference.session.federation.study.digest != study.digest:
            exact_site = replace(pooled_site, study=study)
            federation = _start_federation(exact_site, EmbeddedEngine())
            exact_connection = replace(connection, federation=federation, pooled_site=exact_site)
            inputs = open_session(study, exact_connection, NullStore(), enforces_plan=False)
            reference = self._exact_reference = ExactReference(*inputs)
        return reference


def _start_federation(pooled_site: Site, engine: Engine) -> Federation:
    specs = build_client_specs(pooled_site)
    grid, node_ids = engine.start_clients(specs)
    site_node_ids = {spec.site.name: node_id for spec, node_id in zip(specs, node_ids, strict=True)}
    return Federation(pooled_site.study, grid, site_node_ids, secrets.token_hex(16))


def build_client_specs(pooled_site: Site) -> list[ClientSpec]:
    """Partition the rows of `pooled_site` among its study's clients."""
    study = pooled_site.study
    cohort = partition.add_client_counts(pooled_site.cohort, study)
    client_rows = partition.partition_rows(cohort, study)
    fold_count = folds.count_folds(study, len(folds.list_present_sites(cohort)))
    plan = build_query_plan(QueryScope(study, cohort.layout, tuple(client_rows), fold_count))
    private_keys, public_keys = generate_key_pairs(client_rows if study.privacy.masking else ())
    specs: list[ClientSpec] = []
    for name, row_indices in client_rows.items():
        site = Site(
            name,
            study,
            cohort.select_rows(row_indices),
            pooled_site.folds.select_rows(row_indices),
            # Only the first client reports the counts over the whole input, so they sum correctly.
            Diagnostics() if specs else pooled_site.diagnostics,
            {key: values[row_indices] for key, values in pooled_site.pooled.items()},
            DisclosurePolicy.SIMULATED,
            checkpoints=pooled_site.checkpoints,
            site_effects=pooled_site.site_effects,
            confirmed_columns=get_confirmed_columns(study, name),
        )
        private_key = private_keys.get(name, b"")
        specs.append(ClientSpec(site, plan, private_key, public_keys))
    return specs
