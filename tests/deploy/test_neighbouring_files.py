"""The guarantee from file to reply: two centres whose files differ by one person, and no more.

Both have the same keys and secrets, so their noise and masks cancel in the replies' difference.
"""

import shutil
from copy import copy
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedasd import FedasdError
from fedasd.analyses.prediction.private.preprocessing import Preprocessor
from fedasd.analyses.prediction.private.training_queries import FeatureMean
from fedasd.data import covariates, phenotypes
from fedasd.data.tables.id_columns import IdColumns
from fedasd.deploy.centre import ledger
from fedasd.deploy.centre.message_handler import CentreMessageHandler
from fedasd.deploy.centre.session import CentreSession
from fedasd.deploy.centre.store import CentreStore
from fedasd.deploy.deployed_study import load_deployed_sweep
from fedasd.errors import RequestRejectedError
from fedasd.federation import wire
from fedasd.federation.parameters import ArraySpec
from fedasd.federation.privacy.clipping import CLIP_NORM_UNITS
from fedasd.federation.statistic import Population
from fedasd.runs.inputs import load_inputs
from tests.consortium import Consortium
from tests.deploy.direct import RUN_ID, exchange_keys, send_preflight
from tests.federation.generated_parameters import (
    corrupt_parameter,
    generate_normal_values,
    generate_statistic,
    generate_values,
)
from tests.support import list_built_in_queries

PERSON_COUNT = 200
FEATURE_NAMES = ["w", "x", "y", "z"]
BASE_SETTINGS = {
    "privacy.epsilon": 1,
    "data.id": "subject_id",
    "data.label": "label",
    "data.features": FEATURE_NAMES,
    "data.ranges": dict.fromkeys(FEATURE_NAMES, (0, 1)),
}
OUTCOME_SETTINGS = {
    "binary": {},
    "multiclass": {"data.outcome": "multiclass", "data.classes": ["0", "1", "2"]},
    "continuous": {
        "data.outcome": "continuous",
        "data.ranges": BASE_SETTINGS["data.ranges"] | {"label": (0, 2)},
    },
}
STEPS = {"privacy.steps": 2}
GAP_SWEEP = {"sweep.data.gaps": ["impute", "drop"]}
DESCRIBE = {"analysis.kind": "describe"}
ANALYSIS_SETTINGS = {
    "one-step": {},
    "descent": STEPS | GAP_SWEEP,
    "families": STEPS | {"data.group": "family"},
    "describe": DESCRIBE | {"analysis.by_site": True},
    "associate": {"analysis.kind": "associate", "data.covariates": ["age", "sex"]},
    "formula": {
        "analysis.kind": "associate",
        "analysis.formula": "ns(age, knots = 20, Boundary.knots = c(10, 30))",
    },
    "psychometrics": {"analysis.kind": "psychometrics", "data.reverse": ["x"]},
}
CASES = [
    case
    for case in product(ANALYSIS_SETTINGS, OUTCOME_SETTINGS)
    if case != ("associate", "multiclass") and (case[0] != "formula" or case[1] == "binary")
]


def generate_table(rng, class_count=2):
    """Return one row per person."""
    features = {name: rng.random(PERSON_COUNT).round(2) for name in FEATURE_NAMES}
    return pd.DataFrame(features).assign(
        subject_id=[f"s{number}" for number in range(PERSON_COUNT)],
        record_id=[f"r{number}" for number in range(PERSON_COUNT)],
        family=[f"f{number}" for number in range(PERSON_COUNT)],
        age=np.append([4, 5, 6, 7], rng.integers(12, 36, PERSON_COUNT - 4)),
        sex=rng.choice(["f", "m"], PERSON_COUNT),
        label=rng.integers(0, class_count, PERSON_COUNT),
    )


def generate_awkward_table(rng, class_count):
    """Return a table in which the person s0 may be unusual in every column."""
    table = generate_table(rng, class_count)
    row_counts = rng.choice([1, 1, 2, 3], PERSON_COUNT) if rng.random() < 0.5 else 1
    table = table.loc[table.index.repeat(row_counts)]
    table = pd.concat([table, *[table[:1]] * rng.choice([0, 1, 8])], ignore_index=True)
    values = rng.random((len(table), len(FEATURE_NAMES))).round(2)
    missing_fractions = np.where(table.subject_id == "s0", 0.3, rng.choice([0, 0.1]))
    values[rng.random(values.shape) < missing_fractions[:, None]] = np.nan
    table[FEATURE_NAMES] = values
    person_rows = np.flatnonzero(table.subject_id == "s0")
    table = table.astype({"w": object})
    table.loc[person_rows[0], "w"] = rng.choice(["0.5", "0,5", "-999", "7", "-nan"])
    table.loc[person_rows, "age"] = rng.choice([4, 400, -1])
    for name in ("record_id", "family"):  # other persons' values
        table.loc[person_rows, name] = rng.choice(table[name], len(person_rows))
    return table.sample(frac=1, random_state=rng)


@dataclass
class CentrePair:
    """Centre a with a file, and its copy without the person s0."""

    consortiums: list[Consortium]
    points: tuple

    @classmethod
    def create(cls, consortium, table, settings, study="behavioral"):
        """Approve `settings` at both centres, and require equal replies to the preflight."""
        settings = BASE_SETTINGS | settings
        neighbour = replace_directory(consortium, consortium.directory / "neighbour")
        shutil.copytree(consortium.directory / "a", neighbour.directory / "a")
        for member, rows in ((consortium, table), (neighbour, table[table.subject_id != "s0"])):
            rows.to_csv(path := member.directory / "table.csv", index=False)
            member.accept_study(study, {"a": path}, settings)
        points = load_deployed_sweep(study, settings).points
        for point in points:
            exchange_keys(consortium, point)
        shutil.copytree(consortium.directory / "a/runs", neighbour.directory / "a/runs")
        for point in points:
            first, second = (send_preflight(member, point) for member in (consortium, neighbour))
            assert first | {"key": ""} == second | {"key": ""}
        return cls([consortium, neighbour], points)

    def __post_init__(self):
        directories = [member.directory / "a" for member in self.consortiums]
        self.handlers = list(map(CentreMessageHandler, directories))
        self.sessions = [
            CentreSession.open_run(directories[0], RUN_ID, point.digest) for point in self.points
        ]
        self.payments = pd.Series(0.0, np.unique(self.sessions[0].site.cohort.ids))

    def compare_replies(self, statistic, point_index=0):
        """Require equal refusals, or replies within the sensitivity. Return if they replied."""
        session, study = self.sessions[point_index], self.points[point_index]
        header = wire.QueryHeader(statistic.wire_name, RUN_ID, study.digest, 3)
        content, replies = wire.pack_query(statistic, header), []
        for handler in self.handlers:
            try:
                shapes, chunks = wire.unpack_reply(handler.handle_message(content))
                replies.append((shapes, np.concatenate(chunks)))
            except RequestRejectedError as error:
                replies.append((str(error), None))
        (description, total), (neighbour_description, neighbour_total) = replies
        assert description == neighbour_description, "the refusals or the shapes differ"
        if total is None:
            return False
        cohort, population = session.site.cohort, session.plan.get_entry(statistic).population
        payers = np.unique(cohort.ids[population.select_rows(session.site.folds)])
        cost = session.client.mechanism.compute_cost(statistic)
        self.payments[payers] += max(cost.training, cost.test)
        # A family may change sides with a member, which costs less than its doubled sensitivity.
        sensitivity = 2 if study.data.group else "s0" in payers
        distance = np.linalg.norm(total - neighbour_total) / CLIP_NORM_UNITS
        assert distance <= sensitivity, f"{statistic.wire_name} exceeds its sensitivity"
        return True

    def compare_planned_statistics(self, rng, point_index=0, populations=tuple(Population)):
        """Compare each step of each statistic over `populations`, first with invalid parameters."""
        session = self.sessions[point_index]
        for entry in session.plan.entries.values():
            for step in range(entry.max_call_count * (entry.population in populations)):
                generate_floats = generate_values if rng.random() < 0.4 else generate_normal_values
                statistic = generate_statistic(
                    rng, entry.query_type, session.plan.scope, step, generate_floats
                )
                corrupted = (
                    corrupt_parameter(rng, statistic, len(session.site.cohort)) for _ in range(3)
                )
                # A corrupted parameter may still be valid, and then it uses up the step.
                queries = *corrupted, statistic
                assert any(self.compare_replies(query, point_index) for query in queries)

    def check_ledger(self):
        """Require that the ledger's charge is at least what any person paid."""
        spent_cost = CentreStore(self.consortiums[0].directory / "a").ledger.get_balance().spent
        assert 0 < self.payments.max() <= spent_cost * (1 + 1e-9), "a person paid more"


def replace_directory(consortium, directory):
    """Return a copy of `consortium` whose centres are under `directory`."""
    consortium = copy(consortium)
    consortium.directory = directory
    return consortium


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("analysis", "outcome"), CASES)
def test_replies_differ_by_at_most_the_sensitivity(analysis, outcome, seed, consortium):
    rng = np.random.default_rng([seed, *analysis.encode(), *outcome.encode()])
    table = generate_awkward_table(rng, 2 if outcome == "binary" else 3)
    if analysis in ("describe", "formula", "psychometrics"):  # the label is optional
        table["label"] = table.label.astype("Int64").mask(rng.random(len(table)) < 0.3)
    settings = ANALYSIS_SETTINGS[analysis] | OUTCOME_SETTINGS[outcome]
    pair = CentrePair.create(consortium, table, settings)
    for point_index in range(len(pair.points)):
        pair.compare_planned_statistics(rng, point_index)
    pair.check_ledger()


def test_cases_cover_every_registered_statistic(consortium, tmp_path):
    covered_types = set()
    for analysis in ANALYSIS_SETTINGS:
        member = replace_directory(consortium, tmp_path / analysis)
        for name in "abc":
            shutil.copytree(consortium.directory / name, member.directory / name)
        table = generate_table(np.random.default_rng(0))
        pair = CentrePair.create(member, table, ANALYSIS_SETTINGS[analysis])
        covered_types.update(pair.sessions[0].plan.query_types.values())
    assert covered_types == {query_type for query_type, _ in list_built_in_queries(epsilon=1)}


# Inputs that would each break the guarantee, with the part of the code that prevents it.


def compare_ages(consortium, rng):
    """Only the age of s0 is too high to be a toddler's age in years."""
    items = {f"qchat{number}": 0 for number in range(1, 11)}
    table = generate_table(rng).assign(age=[30, *[2] * (PERSON_COUNT - 1)], **items)
    pair = CentrePair.create(consortium, table, DESCRIBE)
    pair.compare_planned_statistics(rng)


def infer_age_units(patch):
    find_age_column = covariates.find_age_column
    patch.setattr(covariates, "find_age_column", lambda *values: find_age_column(*values[:2]))


def compare_means(pair, mean_shape):
    preprocessor = Preprocessor(np.full(mean_shape, 0.9), np.full(4, 100.0))
    pair.compare_replies(FeatureMean(preprocessor))


def compare_broadcast_shape(consortium, rng):
    compare_means(CentrePair.create(consortium, generate_table(rng), {}), (1, 160, 1, 4))


def compare_shape_of_row_count(consortium, rng):
    compare_means(CentrePair.create(consortium, generate_table(rng), {}), (PERSON_COUNT, 4))


def accept_any_shape(patch):
    patch.setattr(ArraySpec, "find_violation", lambda spec, value: None)


def compare_sweep(consortium, rng):
    table = generate_table(rng)
    table.loc[0, "x"] = np.nan
    pair = CentrePair.create(consortium, table, STEPS | GAP_SWEEP)
    pair.compare_planned_statistics(rng, 0, [Population.TRAINING])
    pair.compare_planned_statistics(rng, 1, [Population.TEST])
    pair.check_ledger()


def charge_one_maximum_per_run(patch):
    sql = ledger.SELECT_RUN_COSTS_SQL.replace("GROUP BY run, study", "GROUP BY run")
    patch.setattr(ledger, "SELECT_RUN_COSTS_SQL", sql)


def compare_shared_second_id(consortium, rng):
    table = generate_table(rng)
    table.loc[:1, FEATURE_NAMES], table.loc[0, "record_id"] = [[0] * 4, [1] * 4], "r1"
    compare_means(CentrePair.create(consortium, table, {}), 4)


def link_by_every_id_column(patch):
    patch.setattr(phenotypes, "select_id_columns", lambda table, data, ids, *_: IdColumns(ids))


@pytest.mark.parametrize("is_fix_removed", [False, True], ids=["fixed", "fix removed"])
@pytest.mark.parametrize(
    ("compare_input", "remove_fix", "failure"),
    [
        (compare_ages, infer_age_units, "exceeds its sensitivity"),
        (compare_broadcast_shape, accept_any_shape, "exceeds its sensitivity"),
        (compare_shape_of_row_count, accept_any_shape, "refusals or the shapes differ"),
        (compare_sweep, charge_one_maximum_per_run, "paid more"),
        (compare_shared_second_id, link_by_every_id_column, "exceeds its sensitivity"),
    ],
)
def test_known_input_breaks_the_guarantee_only_without_its_fix(
    compare_input, remove_fix, failure, is_fix_removed, consortium, monkeypatch
):
    rng = np.random.default_rng(0)
    if is_fix_removed:
        remove_fix(monkeypatch)
        with pytest.raises(AssertionError, match=failure):
            compare_input(consortium, rng)
    else:
        compare_input(consortium, rng)


# Files whose reading would depend on other persons, which a steward cannot approve.


def write_two_id_columns(directory, rng):
    generate_table(rng).to_csv(directory / "table.csv", index=False)
    return directory / "table.csv", "behavioral", BASE_SETTINGS | {"data.id": None}


def write_unnamed_label(directory, rng):
    table = generate_table(rng).rename(columns={"label": "cohort"})
    table.assign(cohort=np.where(table.cohort, "ASD", "TD")).to_csv(path := directory / "table.csv")
    return path, "behavioral", BASE_SETTINGS | {"data.label": None}


def write_copied_photo(directory, rng):
    for index, pixels in enumerate(rng.integers(0, 256, (30, 32, 32), np.uint8)[[0, *range(30)]]):
        (class_directory := directory / ("autistic" if index < 15 else "control")).mkdir(
            exist_ok=True
        )
        Image.fromarray(pixels).save(class_directory / f"{index}.png")
    return directory, "facial", {"privacy.epsilon": 1, "data.align": False}


def write_scans(directory, rng):
    ids = [f"sub-{number:02}" for number in range(30)]
    table = pd.DataFrame({"participant_id": ids, "diagnosis": np.arange(30) % 2})
    table.to_csv(directory / "participants.tsv", sep="\t", index=False)
    paths = [directory / f"{person_id}_timeseries.tsv" for person_id in ids]
    for path in paths:
        series = pd.DataFrame(rng.standard_normal((40, 3)), columns=["front", "middle", "back"])
        series.to_csv(path, sep="\t", index=False)
    return paths, (directory, "abide", {"privacy.epsilon": 1})


def write_copied_scan(directory, rng):
    paths, study = write_scans(directory, rng)
    shutil.copy(paths[0], paths[1])
    return study


def write_reordered_scan(directory, rng):
    paths, study = write_scans(directory, rng)
    pd.read_csv(paths[0], sep="\t").iloc[:, ::-1].to_csv(paths[0], sep="\t", index=False)
    return study


def write_one_named_atlas(directory, rng):
    paths, study = write_scans(directory, rng)
    paths[0].rename(directory / "sub-00_atlas-Gordon_timeseries.tsv")
    return study


@pytest.mark.parametrize(
    ("write_data", "remedy"),
    [
        (write_two_id_columns, "Set data.id"),
        (write_unnamed_label, "Set data.label"),
        (write_copied_photo, "photos are copies"),
        (write_copied_scan, "scans are copies"),
        (write_reordered_scan, "different headers"),
        (write_one_named_atlas, "in all or in none"),
    ],
)
def test_reading_that_depends_on_other_persons_cannot_be_approved(
    write_data, remedy, consortium, tmp_path
):
    (directory := tmp_path / "data").mkdir()
    path, study, settings = write_data(directory, np.random.default_rng(0))
    settings = {key: value for key, value in settings.items() if value is not None}
    with pytest.raises(FedasdError, match=f"must not infer.*{remedy}"):
        consortium.accept_study(study, {"a": path}, settings)
    inputs = load_inputs(study, path, 3, settings)
    assert remedy in " ".join(inputs.get_dataset(inputs.sweep.points[0]).diagnostics.notes)
