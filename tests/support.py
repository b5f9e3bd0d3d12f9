"""Helper functions shared by the test modules."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import psutil
from pydantic import ValidationError
from typer.testing import CliRunner

from fedasd.analyses.analysis import build_query_plan
from fedasd.analyses.prediction.arms import FEDERATED
from fedasd.analyses.prediction.candidates import TrainingJob
from fedasd.analyses.prediction.cross_validation import train_folds
from fedasd.cli import app
from fedasd.cohort import Cohort, Layout
from fedasd.data.folds import NEVER_TESTED, Folds, count_folds
from fedasd.engines.base import ClientSpec
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.families import FAMILY_TYPES, Binomial
from fedasd.families.metrics import get_metric_names
from fedasd.federation.aggregation import Federation
from fedasd.federation.parameters import QueryScope
from fedasd.federation.session import QuerySession
from fedasd.federation.site import DisclosurePolicy, Site
from fedasd.runs import inputs
from fedasd.study import Study
from fedasd.study.analysis_settings import ANALYSIS_ROLE

ROOT = Path(__file__).parents[1]
# Settings that between them enter every built-in query in some plan.
PLAN_VARIANTS = (
    {},
    {"training": {"method": "fedavg"}, "evaluation": {"baselines": ["personalised"]}},
    {"augment": {"samples": 10}},
    {"data": {"adjust": "combat"}},
    {"analysis": {"formula": "label * age"}},
    {"analysis": {"formula": "label + (1 | site)"}},
    {"data": {"kind": "fmri"}},  # whose private model is fitted in many steps
    {"federation": {"clients": "sites"}, "analysis": {"by_site": True}},
)


def run_cli(*arguments, **options):
    """Run `fedasd` in a subprocess, passing `options` to `subprocess.run`."""
    command = [sys.executable, "-m", "fedasd", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def invoke_cli(*arguments):
    """Run a successful `fedasd` command in this process, and return its standard output.

    This avoids the import time of a subprocess. Use `run_cli` to test errors and exit codes.
    """
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def to_dotted_keys(settings):
    """Convert keys such as `training__rounds` to `training.rounds`."""
    return {key.replace("__", "."): value for key, value in settings.items()}


def read_dataset(study, data, **settings):
    """Return the dataset of the study's first sweep point, including its excluded rows."""
    study_inputs = inputs.load_inputs(study, data, settings=to_dotted_keys(settings))
    return study_inputs.get_dataset(study_inputs.sweep.points[0])


def format_diagnostics(dataset):
    """Join the dataset's interpretations, notes and warnings into one string."""
    diagnostics = dataset.diagnostics
    return "\n".join([*diagnostics.interpretations, *diagnostics.notes, *diagnostics.warnings])


def count_persons(dataset):
    return len(set(dataset.drop_excluded_rows().cohort.groups))


def get_metric_values(run, arm="federated"):
    """Return the binary metrics of `arm`, shaped (sweep points, metrics)."""
    return run.results.query("arm == @arm")[
        list(get_metric_names(Binomial.stratum_metrics))
    ].to_numpy(float)


def get_weights(run, point=1):
    return run.model(point).saved_model.batch.weights


def read_code_blocks(page, language):
    """Return the code blocks of docs/`page` whose language matches the regex `language`."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def assert_class_means(table, frame):
    """Assert that each sweep point of the example analysis's `table` matches pandas on `frame`."""
    expected = frame.groupby("class")[[f"A{n}" for n in range(1, 11)]].mean().T
    for _, point in table.groupby("point"):
        assert point.feature.tolist() == expected.index.tolist()
        np.testing.assert_allclose(point[["negative", "positive"]], expected, atol=1e-12)


def build_table_cohort(features, labels, **fields):
    layout = Layout.table([f"x{index}" for index in range(features.shape[1])])
    return Cohort.from_outcome(labels, **fields).with_block(layout, features)


def build_plan(study, layout, site_names):
    """Return the query plan of `study` among `site_names`."""
    site_names = tuple(site_names)
    return build_query_plan(
        QueryScope(study, layout, site_names, count_folds(study, len(site_names)))
    )


def build_session(study, cohort, client_indices, folds=None, pooled=None):
    """Open a session on embedded clients. `client_indices` (rows,) assigns each row to a client.

    It does not enforce the plan's limits, so that a test can repeat a query or choose any fold.
    """
    folds = folds or Folds(np.full(len(cohort), NEVER_TESTED), np.zeros(len(cohort), int))
    row_masks = {f"client {index}": client_indices == index for index in np.unique(client_indices)}
    plan, specs = build_plan(study, cohort.layout, row_masks), []
    for name, row_mask in row_masks.items():
        site = Site(name, study, cohort.select_rows(row_mask), folds.select_rows(row_mask))
        site_scores = {arm: values[row_mask] for arm, values in (pooled or {}).items()}
        site = replace(site, pooled=site_scores, disclosure=DisclosurePolicy.SIMULATED)
        specs.append(ClientSpec(site, plan))
    grid, node_ids = EmbeddedEngine().start_clients(specs)
    federation = Federation(study, grid, dict(zip(row_masks, node_ids, strict=True)), "run")
    return QuerySession(federation, plan, enforces_plan=False)


def fit_fold(study, cohort, client_indices, fold, folds=None):
    """Train the federated arm for one `fold`, and return its `ModelBatch`."""
    session = build_session(study, cohort, client_indices, folds)
    feature_mask, site_names = np.ones(cohort.layout.width, bool), session.plan.scope.site_names
    job = TrainingJob(session, study, FEDERATED, cohort.layout, feature_mask, site_names)
    (trained,) = train_folds(job, np.array([fold]))
    return trained.batch


def list_built_in_queries(**privacy):
    """Map each (query type, outcome type) that a built-in analysis can plan to such a study."""
    layout, studies = Layout.table(["x0", "x1"]), {}
    privacy = privacy or {"masking": True}
    for kind, outcome, sections in product(ANALYSIS_ROLE.built_in, FAMILY_TYPES, PLAN_VARIANTS):
        classes = ("a", "b", "c") if FAMILY_TYPES[outcome].has_listed_classes else ()
        data = {"outcome": outcome, "classes": classes} | sections.get("data", {})
        with suppress(ValidationError):
            analysis = {"kind": kind} | sections.get("analysis", {})
            study = Study(**sections | {"data": data, "analysis": analysis}, privacy=privacy)
            for query_type in build_plan(study, layout, "abc").query_types.values():
                studies.setdefault((query_type, outcome), study)
    return studies


def assert_runs_equal(first, second):
    assert first.results.equals(second.results) and first.sites.equals(second.sites)
    for point in first.results.point.unique():
        assert np.array_equal(get_weights(first, point), get_weights(second, point))


@contextmanager
def track_child_processes(name):
    """Yield an environment tagged with `name`, and a function that lists processes that have it.

    Those processes are killed on exit.
    """

    def list_processes():
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("STARTED_BY") == str(name)
        ]

    try:
        yield os.environ | {"STARTED_BY": str(name), "SPT_NOENV": "1"}, list_processes
    finally:
        for process in (remaining_processes := list_processes()):
            process.kill()
        psutil.wait_procs(remaining_processes, timeout=5)
