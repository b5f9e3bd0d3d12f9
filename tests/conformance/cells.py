"""The cells of the conformance matrix, and their execution through `fedasd.run`."""

import os
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedasd
from fedasd.families import FAMILY_TYPES
from fedasd.study import Study
from fedasd.study.analysis_settings import BUILT_IN_ANALYSES
from fedasd.study.applicability import has_effect
from tests.conformance import references
from tests.conformance.hazards import FEATURE_NAMES, HAZARDS, VALUE_RANGE, Sample

# Seeds the data, the folds and the noise. The suite must pass with nearly any value.
SEED = int(os.environ.get("CONFORMANCE_SEED", "0"))
# At the largest permitted epsilon, a private result must agree with the exact reference.
MECHANISM_SETTINGS = {"exact": {}, "private": {"privacy.epsilon": 100}}
# These shorten a run, and are passed to the studies in which they have an effect.
FAST_SETTINGS = {"evaluation.baselines": [], "evaluation.folds": 3, "training.penalty": 1}


class Cell(NamedTuple):
    """One combination of the values of analysis.kind and data.outcome, a mechanism and a hazard."""

    analysis: str
    outcome: str
    mechanism: str
    hazard: str

    def __str__(self):
        return "-".join(self)


def list_cells():
    """Return every cell, from the registries of analyses and families."""
    combinations = product(BUILT_IN_ANALYSES, FAMILY_TYPES, MECHANISM_SETTINGS, HAZARDS)
    return [Cell(*combination) for combination in combinations]


@dataclass(frozen=True)
class CellResult:
    """A finished run with its input, which is what a check receives."""

    cell: Cell
    sample: Sample
    run: fedasd.Run
    training_result: "CellResult | None" = None  # of the model that a validation tests

    @property
    def is_private(self):
        return self.cell.mechanism == "private"

    @property
    def point(self):
        """The run's only sweep point, as in run.json."""
        return self.run.record["points"][0]

    @property
    def feature_names(self):
        return self.point["study"]["data"]["features"]

    @cached_property
    def tables(self):
        """The tables that have rows, by name."""
        rows_by_name = self.point["tables"] | self.run.record.get("tables", {})
        return {name: self.run.table(name) for name, rows in rows_by_name.items() if rows}

    @cached_property
    def metrics(self):
        """The federated arm's row of results.csv, without its empty columns."""
        return self.tables["results"].set_index("arm").loc["federated"].dropna()

    @cached_property
    def predictions(self):
        """The reference predictions for the sample's rows.

        A validation or a private study tests one model, so these come from its equation. Otherwise,
        and where that model may have memorised the persons, they are scikit-learn's by fold.
        """
        if self.training_result or (self.is_private and not self.sample.training_features):
            equation = (self.training_result or self).tables["equation"]
            values = references.apply_equation(self.sample, equation)
        else:
            values = references.predict_out_of_fold(self.sample, self.feature_names)
        frame = self.sample.frame
        person_indices = pd.factorize(frame.id)[0]
        return references.Predictions(
            frame.target.to_numpy(), values, person_indices, self.point["threshold"]
        )


def build_settings(cell, sample):
    """Return the settings that a user would declare for `sample`, as dotted keys."""
    settings = {
        "seed": SEED,
        "analysis.kind": cell.analysis,
        "data.outcome": cell.outcome,
        "data.id": "id",
        "data.site": "site",
        "data.label": "label",
        **MECHANISM_SETTINGS[cell.mechanism],
    }
    study = Study(
        analysis={"kind": cell.analysis},
        data={"outcome": cell.outcome},
        privacy={"epsilon": settings.get("privacy.epsilon")},
    )
    feature_names = list(FEATURE_NAMES)
    if has_effect("evaluation.baselines", study):
        feature_names += sample.training_features
    numeric_columns = feature_names if sample.class_names else [*feature_names, "label"]
    settings["data.features"] = feature_names
    settings["data.ranges"] = dict.fromkeys(numeric_columns, VALUE_RANGE)
    settings["data.age_unit"] = "months" if sample.has_age_in_months else "years"
    optional_settings = FAST_SETTINGS | {
        "data.classes": sample.class_names,
        "data.positive": "autism",
        "data.covariates": () if study.analysis.formula else sample.covariates,
    }
    return settings | {
        key: value for key, value in optional_settings.items() if has_effect(key, study)
    }


class CellRunner:
    """Runs each cell at most once, so that a validation reuses the model of a prediction cell."""

    def __init__(self, output_directory: Path):
        self.output_directory = output_directory
        self.study_path = output_directory / "study.toml"
        self.study_path.touch()
        self.results: dict[Cell, CellResult] = {}

    def get_result(self, cell):
        if cell not in self.results:
            self.results[cell] = self.run_cell(cell)
        return self.results[cell]

    def run_cell(self, cell, random_term=None):
        """Run `cell`. With `random_term`, that replaces the site's fixed intercepts."""
        is_validation = cell.analysis == "validate"
        # A validation gets other persons than its model was trained on.
        generator = np.random.default_rng([SEED, is_validation, *cell.hazard.encode()])
        sample = HAZARDS[cell.hazard](cell.outcome, generator)
        if is_validation:
            training_result = self.get_result(cell._replace(analysis="predict"))
            study_path = training_result.run.model().path
            feature_names = training_result.feature_names
            settings = {"seed": SEED, "data.site": "site", **MECHANISM_SETTINGS[cell.mechanism]}
        else:
            training_result, study_path = None, self.study_path
            settings = build_settings(cell, sample)
            feature_names = settings["data.features"]
        if random_term:
            terms = "label", *settings.pop("data.covariates"), random_term
            settings["analysis.formula"] = " + ".join(terms)
        run = fedasd.run(
            study_path,
            sample.build_input_table(feature_names),
            settings=settings,
            out=self.output_directory / f"{cell}{'-mixed' * bool(random_term)}",
            report=False,
            workers=1,
        )
        return CellResult(cell, sample, run, training_result)
