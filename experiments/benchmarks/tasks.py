"""Define the timed studies, and export their data and split for the peers."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedasd.analyses.analysis import build_query_plan
from fedasd.analyses.prediction.private.training_queries import ClippedGradient
from fedasd.data import folds, partition
from fedasd.federation.mechanisms import create_mechanism
from fedasd.federation.parameters import QueryScope
from fedasd.runs import inputs
from tests.consortium import format_set_options

DEFAULT_SETTINGS = {"evaluation.scheme": "holdout", "evaluation.baselines": []}
SMILES_PATH = "faces/smiles"
SMILES_SETTINGS = {"data.positive": "smiling"}


@dataclass(frozen=True)
class Task:
    """A study, with one holdout split and no baselines unless `settings` overrides them."""

    study: str
    data_path: Path
    clients: int | str
    settings: dict = field(default_factory=dict)

    def to_arguments(self):
        options = format_set_options(DEFAULT_SETTINGS | self.settings)
        return [self.study, "--data", self.data_path, "--clients", self.clients, *options]

    def to_json(self):
        return json.dumps(
            [self.study, str(self.data_path), self.clients, DEFAULT_SETTINGS | self.settings]
        )

    def export_arrays(self, path):
        """Write the standardised first fold and the settings to the .npz file `path`."""
        study_inputs = inputs.load_inputs(
            self.study, self.data_path, self.clients, DEFAULT_SETTINGS | self.settings
        )
        study = study_inputs.sweep.points[0]
        cohort = study_inputs.get_dataset(study).drop_excluded_rows().cohort
        cohort, fold_assignment = folds.assign_folds(
            cohort, study, folds.list_present_sites(cohort)
        )
        client_rows = list(partition.partition_rows(cohort, study).values())
        row_indices = np.concatenate(client_rows)
        features = cohort.features[row_indices].astype(np.float32)
        labels = cohort.outcome[row_indices].astype(np.float32)
        is_training = fold_assignment.outer[row_indices] != 0
        features = np.nan_to_num(
            (features - np.nanmean(features[is_training], axis=0))
            / np.nanstd(features[is_training], axis=0)
        )
        settings = study.training.model_dump() | {
            "model": study.model.model_dump(),
            "layout": cohort.layout.to_json(),
            "clients": len(client_rows),
            "privacy": dict(study.privacy, steps=study.privacy.step_count),
            "noise": study.is_private and _compute_gradient_noise(study, cohort, len(client_rows)),
        }
        client_indices = np.repeat(np.arange(len(client_rows)), list(map(len, client_rows)))[
            is_training
        ]
        arrays = {
            "train": features[is_training],
            "train_labels": labels[is_training],
            "test": features[~is_training],
            "test_labels": labels[~is_training],
        }
        np.savez(path, settings=json.dumps(settings), client_indices=client_indices, **arrays)


def _compute_gradient_noise(study, cohort, client_count):
    """Return the SD of all the clients' noise in each value of a private study's gradient."""
    scope = QueryScope(study, cohort.layout, tuple(map(str, range(client_count))), fold_count=1)
    return create_mechanism(build_query_plan(scope)).compute_noise_sd(ClippedGradient(None, None))
