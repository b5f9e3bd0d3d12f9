"""Compare a private `associate` with the exact one, on real features with generated labels.

`python -m experiments.private_differences DATA [NAME...]`. Each run draws a label that site, age
and sex confound, and plants differences of 0.3 residual SDs in some features and -0.5 in as many.
"""

import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import fedasd

SEEDS = range(2000, 2300)  # the estimator's constants were set on other seeds
EPSILONS = (None, 1, 4, 8)
SMALL_EFFECT, LARGE_EFFECT = 0.3, -0.5


@dataclass(frozen=True)
class Sample:
    """Real persons' features, with the site, age and sex of each."""

    features: pd.DataFrame
    persons: pd.DataFrame
    value_range: tuple[float, float]
    planted_count: int = 5  # features with each effect
    # This many features are missing for 30% of the positive class and 5% of the other.
    incomplete_count: int = 0


def load_abide(data_directory: Path) -> Sample:
    """Return 68 thickness measures of 1,035 persons at 17 sites."""
    directory = data_directory / "abide-anatomy"
    paths = sorted(directory.glob("*_thickness.tsv"))
    table = pd.concat([pd.read_csv(path, sep="\t", index_col=0) for path in paths], axis=1)
    phenotypes = pd.read_csv(next(directory.glob("Phenotypic*")), index_col="SUB_ID")
    phenotypes = phenotypes.loc[[int(name[-7:]) for name in table.index]]
    persons = {
        "site": phenotypes.SITE_ID.str.replace(r"_\d$", "", regex=True),
        "age": phenotypes.AGE_AT_SCAN,
        "is_male": phenotypes.SEX == 1,
    }
    return Sample(table.filter(regex="(?<!Thickness)_thickness$"), pd.DataFrame(persons), (0, 6))


def load_fcon1000(data_directory: Path) -> Sample:
    """Return the thickness measures of the 1000 Functional Connectomes Project."""
    table = pd.read_csv(data_directory / "published/normative/fcon1000.csv")
    persons = table[["site", "age"]].assign(is_male=table.sex == 1)
    return Sample(table.filter(regex="(?<!Thickness)_thickness$"), persons, (0, 6))


def load_questionnaire(data_directory: Path) -> Sample:
    """Return five scale scores of psych's `bfi`, for 1,000 persons assigned to five sites."""
    table = pd.read_csv(data_directory / "published/psychometrics/bfi.csv")[:1000]
    scores = {name: table.filter(regex=rf"^{name}\d").sum(axis=1, skipna=False) for name in "ACENO"}
    persons = table[["age"]].assign(site=table.index % 5, is_male=table.gender == 1)
    return Sample(pd.DataFrame(scores), persons, (0, 40), planted_count=1, incomplete_count=3)


LOADERS = {"abide": load_abide, "fcon1000": load_fcon1000, "questionnaire": load_questionnaire}


def compute_residual_sds(sample: Sample) -> np.ndarray:
    """Return each feature's SD about its fit on the site, age and sex."""
    design = pd.get_dummies(sample.persons, columns=["site"]).to_numpy(float)
    sds = []
    for values in sample.features.to_numpy().T:
        rows, values = design[~np.isnan(values)], values[~np.isnan(values)]
        sds.append(np.std(values - rows @ np.linalg.lstsq(rows, values)[0]))
    return np.array(sds)


def run_study(sample: Sample, sds: np.ndarray, seed: int, epsilon: float | None) -> dict:
    """Return the interval width in residual SDs and the error rates of one run."""
    rng, persons = np.random.default_rng(seed), sample.persons.reset_index(drop=True)
    sites = pd.factorize(persons.site)[0]
    probabilities = rng.uniform(0.3, 0.6, sites.max() + 1)[sites]
    probabilities += 0.15 * (persons.is_male - 0.85) - 0.006 * (persons.age - persons.age.mean())
    labels = (rng.random(len(sites)) < probabilities).to_numpy(int)
    effects = np.repeat([SMALL_EFFECT, LARGE_EFFECT], sample.planted_count)
    effects = rng.permutation(np.pad(effects, (0, len(sds) - len(effects))))
    values = sample.features.to_numpy() + np.outer(labels, effects * sds)
    is_missing = rng.random(values.shape) < 0.05 + 0.25 * labels[:, None]
    values[is_missing & (np.arange(len(sds)) < sample.incomplete_count)] = np.nan
    sex = np.where(persons.is_male, "m", "f")
    frame = pd.concat([pd.DataFrame(values).add_prefix("y"), persons[["site", "age"]]], axis=1)
    settings = {
        "seed": seed,
        "analysis.kind": "associate",
        "data.features": ["y*"],
        "data.site": "site",
        "data.covariates": ["age", "sex"],
        "data.age_unit": "years",
        "data.ranges": {"y*": sample.value_range},
    } | ({"privacy.epsilon": epsilon} if epsilon else {})
    with tempfile.TemporaryDirectory() as output_directory:
        frame = frame.assign(sex=sex, label=labels)
        run = fedasd.run("behavioral", frame, settings=settings, out=output_directory, report=False)
        table = run.table("associations")
    is_discovery, truth = table.q < 0.05, effects * sds
    is_estimated = table.estimate.notna()
    is_covered = (table.estimate_low < truth) & (truth < table.estimate_high)
    return {
        "estimated": is_estimated.mean(),
        "width": ((table.estimate_high - table.estimate_low) / sds).median(),
        "coverage": is_covered[is_estimated].mean(),
        "power": is_discovery[effects == SMALL_EFFECT].mean(),
        "false_discovery_rate": is_discovery[effects == 0].sum() / max(is_discovery.sum(), 1),
    }


def report_sample(name: str, sample: Sample, seeds: range = SEEDS) -> None:
    """Print the mean results at each ε."""
    sds = compute_residual_sds(sample)
    for epsilon in EPSILONS:
        results = Parallel(-1)(delayed(run_study)(sample, sds, seed, epsilon) for seed in seeds)
        print(name, f"ε = {epsilon}:", pd.DataFrame(results).mean().round(3).to_dict(), flush=True)


if __name__ == "__main__":
    for name in sys.argv[2:] or LOADERS:
        report_sample(name, LOADERS[name](Path(sys.argv[1])))
