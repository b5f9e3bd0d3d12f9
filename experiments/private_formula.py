"""The calibration of a private `associate` with a formula, on generated data with known effects.

Run `python -m experiments.private_formula [REPEAT_COUNT]`.
"""

import sys
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedasd

PERSON_COUNT, SITE_COUNT, FEATURE_COUNT = 2000, 4, 10
EPSILONS = (2, 8, 100)
FEATURE_NAMES = [f"y{index}" for index in range(FEATURE_COUNT)]
TRUE_COEFFICIENTS = {
    "Intercept": 10.0,
    "label": 0.5,
    "age": -0.15,
    "I(age^2)": 0.002,
    "sex": 0.3,
    "label:age": -0.02,
}
SITE_EFFECT_BY_FORMULA = {
    "label * age + I(age^2) + sex + site": 0.4,
    "label * age + I(age^2) + sex": 0.0,
}


def generate_rows(seed: int, site_effect: float) -> pd.DataFrame:
    """Return rows with a skewed age, which like the site confounds the label."""
    rng = np.random.default_rng(seed)
    sites = rng.integers(0, SITE_COUNT, PERSON_COUNT)
    ages = (6 + sites + rng.gamma(2.5, 4, PERSON_COUNT)).clip(max=65)
    labels = rng.random(PERSON_COUNT) < 0.25 + 0.08 * sites + ages / 200
    is_male = rng.random(PERSON_COUNT) < 0.7 + 0.1 * labels
    design = np.column_stack([ages**0, labels, ages, ages**2, is_male, labels * ages])
    means = design @ list(TRUE_COEFFICIENTS.values()) + site_effect * sites
    features = means[:, None] + rng.standard_normal((PERSON_COUNT, FEATURE_COUNT))
    columns = {"site": sites, "age": ages, "label": labels * 1, "sex": np.where(is_male, "m", "f")}
    return pd.DataFrame(features, columns=FEATURE_NAMES).assign(**columns)


def fit_coefficients(
    rows: pd.DataFrame, formula: str, epsilon: float | None, seed: int
) -> pd.DataFrame:
    """Return coefficients.csv."""
    settings = {
        "seed": seed,
        "analysis.kind": "associate",
        "analysis.formula": formula,
        "data.features": FEATURE_NAMES,
        "data.ranges": {"y*": [0, 20], "age": [0, 70]},
    } | ({"privacy.epsilon": epsilon} if epsilon else {})
    with TemporaryDirectory() as directory:
        run = fedasd.run(
            "behavioral", rows, settings=settings, out=f"{directory}/run", report=False
        )
        return run.table("coefficients")


def main(repeat_count: int) -> None:
    """Print each term's coverage, bias in standard errors, and error relative to the exact one."""
    for formula, site_effect in SITE_EFFECT_BY_FORMULA.items():
        tables = []
        for seed in range(repeat_count):
            rows = generate_rows(seed, site_effect)
            exact_errors = fit_coefficients(rows, formula, None, seed).se
            for epsilon in EPSILONS:
                table = fit_coefficients(rows, formula, epsilon, seed)
                tables.append(table.assign(epsilon=epsilon, se_ratio=table.se / exact_errors))
        table = pd.concat(tables)
        true_values = table.term.map(TRUE_COEFFICIENTS)
        table["z"] = (table.estimate - true_values) / table.se
        is_covered = true_values.between(table.estimate_low, table.estimate_high)
        table["coverage"] = is_covered.astype(float).where(table.se.notna())
        summary = table.groupby(["epsilon", "term"], sort=False).agg(
            estimated=("se", lambda errors: errors.notna().mean()),
            coverage=("coverage", "mean"),
            mean_z=("z", "mean"),
            sd_z=("z", "std"),
            se_ratio=("se_ratio", "median"),
        )
        print(formula, summary.round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
