"""Estimate how often default settings report a finding in a file that has none.

`python -m experiments.null_files [FILES]`. Each generated file has one hazard and no true effect.
A finding is p < 0.05 for the null predictor's odds ratio, any q < 0.05 among the odds ratios or
in `associate`, or an interval for the leading AUC that lies above 0.5.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import fedasd

FEATURE_COUNT = 10
SIGNIFICANCE_LEVEL = 0.05
VISIT_ID_FORMATS = ("sub-{:03}_ses-{}", "P{:03}_V{}", "P{:03}_{}", "{}-T{}")


def build_frame(features: np.ndarray, **columns: object) -> pd.DataFrame:
    """Name the columns of `features` x0, x1 and so on, and append `columns`."""
    return pd.DataFrame(features).add_prefix("x").assign(**columns)


def generate_missing_confounder(rng: np.random.Generator) -> pd.DataFrame:
    """Generate x1, which has the effect and is often missing, and its correlate x0."""
    features = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], 600)
    labels = rng.logistic(size=600) < 1.5 * features[:, 1]
    features[rng.random(600) < 0.4, 1] = np.nan
    return build_frame(features, label=labels.astype(int))


def generate_unnamed_site(rng: np.random.Generator) -> pd.DataFrame:
    """Generate sites that differ in prevalence and in every feature."""
    sites = rng.integers(0, 3, 450)
    features = rng.standard_normal((450, FEATURE_COUNT)) + sites[:, None]
    labels = rng.random(450) < np.array([0.2, 0.5, 0.8])[sites]
    return build_frame(features, site=[f"S{site}" for site in sites], label=labels.astype(int))


def generate_visits(rng: np.random.Generator, person_count: int, visit_count: int) -> pd.DataFrame:
    """Generate visits whose intraclass correlation is drawn from 0.2 to 0.95, in random order."""
    persons, visits = np.divmod(rng.permutation(person_count * visit_count), visit_count)
    correlation = rng.uniform(0.2, 0.95)
    features = correlation**0.5 * rng.standard_normal((person_count, FEATURE_COUNT))[persons]
    features += (1 - correlation) ** 0.5 * rng.standard_normal(features.shape)
    labels = (rng.permutation(person_count) % 2)[persons]
    return build_frame(features, id=persons, visit=visits + 1, label=labels)


def generate_travelling_people(rng: np.random.Generator) -> pd.DataFrame:
    """Generate persons who are each measured at four sites."""
    return generate_visits(rng, 40, 4).rename(columns={"visit": "site"})


def generate_visits_inside_ids(rng: np.random.Generator) -> pd.DataFrame:
    """Generate three visits per person, which only the ids tell apart."""
    frame, id_format = generate_visits(rng, 48, 3), rng.choice(VISIT_ID_FORMATS)
    return frame.assign(id=list(map(id_format.format, frame.id, frame.pop("visit"))))


GENERATORS = (
    generate_missing_confounder,
    generate_unnamed_site,
    generate_travelling_people,
    generate_visits_inside_ids,
)


def find_false_findings(
    generate_file: Callable[[np.random.Generator], pd.DataFrame], seed: int
) -> dict[str, bool]:
    """Return whether each analysis that is null for the generated file reports a finding."""
    frame = generate_file(np.random.default_rng(seed))
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        frame.to_csv(directory / "data.csv", index=False)
        (directory / "study.toml").write_text('data.features = ["x*"]')

        def run_analysis(kind: str) -> fedasd.Run:
            return fedasd.run(
                directory / "study.toml",
                directory / "data.csv",
                clients=None if "site" in frame else 3,
                settings={"analysis.kind": kind},
                out=directory / kind,
                report=False,
            )

        run = run_analysis("predict")
        has_odds_ratios = (run.folder / "odds_ratios.csv").exists()
        findings = {
            "x0's odds ratio": has_odds_ratios
            and run.table("odds_ratios").p[0] < SIGNIFICANCE_LEVEL
        }
        if generate_file is not generate_missing_confounder:
            findings["any odds ratio"] = (
                has_odds_ratios and run.table("odds_ratios").q.min() < SIGNIFICANCE_LEVEL
            )
            metric = "auc_within_site" if "site" in frame else "auc"
            findings["AUC"] = run.results[f"{metric}_low"][0] > 0.5
            associations = pd.read_csv(run_analysis("associate").folder / "associations.csv")
            findings["associate"] = associations.q.min() < SIGNIFICANCE_LEVEL
        return findings


def main() -> None:
    """Print the fraction of files with a false finding, by hazard and analysis."""
    file_count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    rates = {
        generate_file.__name__.removeprefix("generate_"): pd.DataFrame(
            Parallel(-1)(
                delayed(find_false_findings)(generate_file, seed) for seed in range(file_count)
            )
        ).mean()
        for generate_file in GENERATORS
    }
    print(pd.DataFrame(rates).T.to_string(float_format="{:.1%}".format, na_rep=""))


if __name__ == "__main__":
    main()
