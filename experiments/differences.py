"""Compute the results in docs/results.md on group differences, adjustment, anatomy and age.

`python -m experiments.differences DATA [PART...]`, with PART any of null, coverage, adjust, anatomy
and age.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedasd

SEED_SWEEP = {"sweep.seed": [0, 1, 2]}
THICKNESS_SETTINGS = {"data.features": ["*_thickness", "!*Mean*"], "data.site": "SITE_ID"}
ASSOCIATE_SETTINGS = THICKNESS_SETTINGS | {
    "analysis.kind": "associate",
    "data.covariates": ["age", "sex"],
}
PRIVATE_ASSOCIATE_SETTINGS = ASSOCIATE_SETTINGS | {
    "privacy.epsilon": 8,
    "data.ranges": {"*_thickness": [1, 5]},
}


def compute_table(name, study, data, settings):
    with tempfile.TemporaryDirectory() as output_directory:
        run = fedasd.run(study, data, settings=settings, out=output_directory, report=False)
        return run.table(name)


def report_false_discoveries(data_directory):
    """Print how many of 100 runs with labels shuffled within sites have any q < 0.05."""
    cases = {
        "connections": ("abide-differences", "abide", {}),
        "connections, ε = 8": ("abide-differences", "abide", {"privacy.epsilon": 8}),
        "thickness": ("behavioral", "abide-anatomy", ASSOCIATE_SETTINGS),
        "thickness, ε = 8": ("behavioral", "abide-anatomy", PRIVATE_ASSOCIATE_SETTINGS),
    }
    for name, (study, directory_name, settings) in cases.items():
        discovery_run_count = 0
        for first_seed in range(0, 100, 10):
            shuffle_settings = {
                "evaluation.shuffle_labels": True,
                "sweep.seed": list(range(first_seed, first_seed + 10)),
            }
            table = compute_table(
                "associations", study, data_directory / directory_name, settings | shuffle_settings
            )
            discovery_run_count += table.query("q < 0.05").seed.nunique()
        print(f"{name}: {discovery_run_count} of 100", flush=True)


def report_coverage(data_directory):
    """Print the coverage of private intervals when site and age are confounders."""
    for person_count, site_count, epsilon in (
        (600, 3, 4),
        (1000, 17, 8),
        (3000, 5, 2),
        (20_000, 10, 1),
    ):
        tables = []
        for seed in range(100):
            rng, effects = np.random.default_rng(seed), np.linspace(0, 1, 6)
            site, age = rng.integers(0, site_count, person_count), rng.uniform(6, 30, person_count)
            label = rng.random(person_count) < 0.1 + 0.5 * site / site_count + age / 100
            confounding = 2 * site / site_count + age / 20
            values = (
                np.outer(label, effects)
                + confounding[:, None]
                + rng.standard_normal((person_count, 6))
            )
            values[rng.random(values.shape) < 0.1] = np.nan
            frame = pd.DataFrame(values).add_prefix("y").assign(site=site, age=age, label=label * 1)
            settings = {
                "seed": seed,
                "analysis.kind": "associate",
                "data.features": ["y*"],
                "data.site": "site",
                "data.covariates": ["age"],
                "data.ranges": {"y*": [-4, 8], "age": [6, 30]},
                "privacy.epsilon": epsilon,
            }
            tables.append(
                compute_table("associations", "behavioral", frame, settings).assign(truth=effects)
            )
        rows = pd.concat(tables).dropna(subset="estimate")
        coverage = ((rows.estimate_low < rows.truth) & (rows.truth < rows.estimate_high)).mean()
        power = (rows.query("truth == 1").q < 0.05).mean()
        print(
            f"{person_count} people, {site_count} sites, ε = {epsilon}: "
            f"{len(rows)} of 600 estimated, ",
            end="",
        )
        print(f"{coverage:.3f} cover, mean error {rows.se.mean():.2f}, d = 1 found in {power:.2f}")


def report_adjustments(data_directory):
    """Print ABIDE's AUC for each value of data.adjust."""
    for scheme, seeds in (("kfold", SEED_SWEEP), ("leave-site-out", {})):
        for method in ("none", "regress", "combat"):
            settings = seeds | {"evaluation.scheme": scheme, "evaluation.baselines": []}
            if method != "none":
                settings |= {"data.adjust": method, "data.covariates": ["age", "sex", "motion"]}
            table = compute_table("summary", "abide", data_directory / "abide", settings).iloc[0]
            print(f"{scheme}, {method}: {table.auc:.3f}, within sites {table.auc_within_site:.3f}")


def report_anatomy(data_directory):
    """Print the AUC of scans and anatomy, combined and separately, on the same folds."""
    with tempfile.TemporaryDirectory() as merged_directory:
        for name in ("abide", "abide-anatomy"):
            Path(merged_directory, name).symlink_to((data_directory / name).resolve())
        settings = SEED_SWEEP | {"evaluation.baselines": ["table", "imaging"]}
        table = compute_table("results", "abide-anatomy", merged_directory, settings)
    print(table.pivot_table(["auc", "auc_within_site"], "seed", "arm", margins=True).round(4))


def report_age_prediction(data_directory):
    """Print the metrics of predicting age from cortical thickness."""
    settings = {
        "data.outcome": "continuous",
        "data.label": "AGE_AT_SCAN",
        "training.method": "exact",
    }
    table = compute_table(
        "summary",
        "behavioral",
        data_directory / "abide-anatomy",
        THICKNESS_SETTINGS | SEED_SWEEP | settings,
    )
    print(table[["arm", "r2", "r2_within_site", "mae"]].round(3))


PARTS = {
    "null": report_false_discoveries,
    "coverage": report_coverage,
    "adjust": report_adjustments,
    "anatomy": report_anatomy,
    "age": report_age_prediction,
}

if __name__ == "__main__":
    for name in sys.argv[2:] or PARTS:
        PARTS[name](Path(sys.argv[1]))
