"""Measure the errors of `psychometrics`: of private alpha, of the intervals, and of the DIF test.

`python -m experiments.psychometrics DATA {noise,coverage,skewed,dif} [RUNS]`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedasd

FIRST_SEED = 1000
ALPHA_TOLERANCE = 0.03
# Persons, items, highest score, the fraction of males, mean threshold, sites and ε.
DIF_DESIGNS = [
    (1000, 10, 4, 0.5, 0, 1, None),
    (1000, 10, 1, 0.8, 2, 1, None),
    (1000, 10, 1, 0.8, 0, 1, None),
    (1000, 10, 1, 0.8, 1, 1, None),
    (250, 25, 4, 0.8, 0.5, 1, None),
    (5000, 10, 4, 0.5, 0.5, 1, None),
    (1000, 10, 4, 0.5, 0, 3, None),
    (3000, 10, 4, 0.5, 0, 3, 8),
]


def run_psychometrics(table: pd.DataFrame, seed: int, settings: dict) -> dict[str, pd.DataFrame]:
    """Return the tables of one run."""
    settings = {key: value for key, value in settings.items() if value}
    settings |= {"analysis.kind": "psychometrics", "seed": seed}
    with tempfile.TemporaryDirectory() as directory:
        run = fedasd.run("behavioral", table, settings=settings, out=directory, report=False)
        return {name: run.table(name) for name in ("reliability", "items")}


def compare_with_bfi(data_directory: Path, seeds: range, resamples: bool) -> None:
    """Compare with each scale's exact values, on the same persons or on samples from them."""
    directory = data_directory / "published/psychometrics"
    responses = pd.read_csv(directory / "bfi.csv")
    for name, keys in pd.read_csv(directory / "bfi.keys.csv", index_col=0).items():
        item_names = [key.lstrip("-") for key in keys]
        settings = {
            "data.features": item_names,
            "data.ranges": dict.fromkeys(item_names, (1, 6)),
            "data.reverse": [key[1:] for key in keys if key.startswith("-")],
        }
        table = responses[item_names].assign(id=responses.rownames)
        expected = run_psychometrics(table, 0, settings)["reliability"].iloc[0]
        for epsilon, site_count in [(None, 1), (2, 3)] if resamples else [(2, 1), (2, 3)]:
            rows = []
            for seed in seeds:
                sample = table.sample(frac=1, replace=resamples, random_state=seed)
                sample = sample.assign(
                    id=range(len(table)), site=np.arange(len(table)) % site_count
                )
                tables = run_psychometrics(sample, seed, settings | {"privacy.epsilon": epsilon})
                rows.append(tables["reliability"].iloc[0])
            results = pd.DataFrame(rows)
            errors = (results.alpha - expected.alpha).abs()
            coverages = [
                ((results[f"{key}_low"] <= value) & (value <= results[f"{key}_high"])).mean()
                for key, value in expected[["alpha", "omega"]].items()
            ]
            print(
                f"{name}, alpha {expected.alpha:.3f}, ε {epsilon}, {site_count} sites: "
                f"median error {errors.median():.4f}, 95th percentile {errors.quantile(0.95):.4f}, "
                f"maximum {errors.max():.4f}; "
                f"within {ALPHA_TOLERANCE}: {(errors < ALPHA_TOLERANCE).mean():.1%}; "
                f"coverage of alpha {coverages[0]:.1%}, of omega {coverages[1]:.1%}",
                flush=True,
            )


def measure_skewed_coverage(seeds: range) -> None:
    """Print the coverage of alpha for 500 persons and ten binary items that 7% endorse."""

    def generate_items(seed: int, person_count: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        latent = rng.normal(rng.normal(size=(person_count, 1)) * np.linspace(0.4, 1.4, 10))
        return pd.DataFrame(latent > 2, dtype=int).add_prefix("item")

    population = generate_items(0, 1_000_000)
    alpha = 10 / 9 * (1 - population.var().sum() / population.sum(axis=1).var())
    rows = [run_psychometrics(generate_items(seed, 500), seed, {})["reliability"] for seed in seeds]
    results = pd.concat(rows)
    print(f"skewed: {((results.alpha_low <= alpha) & (alpha <= results.alpha_high)).mean():.1%}")


def measure_dif_errors(seeds: range) -> None:
    """Print the rates of false findings where males are 0.5 SD higher in the trait alone."""
    for design in DIF_DESIGNS:
        person_count, item_count, max_score, male_fraction, threshold, site_count, epsilon = design
        item_names, results = [f"item{index}" for index in range(item_count)], []
        for seed in seeds:
            rng = np.random.default_rng(seed)
            sites = np.arange(person_count) % site_count
            site_offsets = sites - (site_count - 1) / 2
            is_male = rng.random(person_count) < male_fraction + 0.3 * site_offsets
            trait = rng.normal(0.5 * is_male)[:, None] * np.linspace(0.4, 1.4, item_count)
            latent = (
                rng.normal(trait) - threshold - rng.permutation(np.linspace(-0.5, 0.5, item_count))
            )
            latent[:, 0] += 0.5 * site_offsets
            table = pd.DataFrame(
                (latent + max_score / 2).round().clip(0, max_score), None, item_names
            )
            table = table.assign(id=table.index, sex=np.where(is_male, "m", "f"), site=sites)
            settings = {"data.ranges": {"item*": (0, max_score)}, "privacy.epsilon": epsilon}
            settings["data.features"] = item_names
            results.append(run_psychometrics(table, seed, settings)["items"])
        p_values, q_values = (np.array([t[name] for t in results]) for name in ("dif_p", "dif_q"))
        print(
            f"{design}: p < 0.05 in {(p_values < 0.05).mean():.1%} of items; "
            f"any q < 0.05 in {(q_values < 0.05).any(axis=1).mean():.1%} of runs",
            flush=True,
        )


if __name__ == "__main__":
    data_path, experiment_name, run_count = (*sys.argv[1:], "200")[:3]
    run_seeds = range(FIRST_SEED, FIRST_SEED + int(run_count))
    if experiment_name == "dif":
        measure_dif_errors(run_seeds)
    elif experiment_name == "skewed":
        measure_skewed_coverage(run_seeds)
    else:
        compare_with_bfi(Path(data_path), run_seeds, resamples=experiment_name == "coverage")
