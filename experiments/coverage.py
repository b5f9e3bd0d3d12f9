"""Estimate how often a run's 95% intervals cover its saved model's true AUC and accuracy.

`python -m experiments.coverage exact|private [RUNS]`. Each run uses a new generated sample. The
true value is the saved model's score on 100,000 further rows.
"""

import sys
import tempfile
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed
from sklearn.metrics import roc_auc_score

import fedasd

POPULATION_SIZE = 100_000
METRICS = ("auc", "accuracy", "auc_within_site")


@dataclass(frozen=True)
class Scenario:
    """The sample size, data distribution and privacy level of a simulated study."""

    person_count: int
    prevalence: float
    class_separation: float  # in standard deviations
    feature_count: int = 10
    epsilon: float | None = None
    item_correlation: float | None = None  # if set, the features are correlated items from 0 to 4

    def sample_rows(
        self, rng: np.random.Generator, row_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return features (row_count, feature_count) and labels (row_count,)."""
        labels = (rng.random(row_count) < self.prevalence).astype(int)
        shift = labels[:, None] * self.class_separation / self.feature_count**0.5
        noise = rng.standard_normal((row_count, self.feature_count))
        if (correlation := self.item_correlation) is None:
            return (noise + shift).clip(-4, 5), labels
        trait = rng.standard_normal((row_count, 1)) + labels[:, None] * self.class_separation
        responses = correlation**0.5 * trait + (1 - correlation) ** 0.5 * noise
        return (responses + 1.5).round().clip(0, 4), labels


SCENARIOS = {
    "exact": [
        Scenario(300, 0.5, 0.0),
        Scenario(1000, 0.3, 0.0),
        Scenario(300, 0.5, 0.5),
        Scenario(300, 0.5, 1.0),
        Scenario(300, 0.5, 2.5),
        Scenario(200, 0.5, 1.5, feature_count=100),
        Scenario(2000, 0.02, 0.0),
        Scenario(2000, 0.02, 1.5),
    ],
    "private": [
        *(
            Scenario(250, 0.5, separation, feature_count, epsilon, correlation)
            for feature_count, correlation in ((10, None), (25, 0.3))
            for separation in (1.8, 0.0)
            for epsilon in (1, 4)
        ),
        Scenario(800, 0.4, 1.0, epsilon=2),
        Scenario(800, 0.4, 3.0, epsilon=8),
        Scenario(2000, 0.05, 1.5, epsilon=2),
        Scenario(20_000, 0.4, 1.5, epsilon=1),
        Scenario(20_000, 0.02, 1.5, epsilon=8),
    ],
}


def evaluate_intervals(seed: int, scenario: Scenario, population: tuple) -> list[list[float]]:
    """Run one study, and return [is covered, interval width] for each of METRICS."""
    value_range = [-4, 5] if scenario.item_correlation is None else [0, 4]
    settings = {"seed": seed, "data.ranges": {"x*": value_range}, "evaluation.baselines": []}
    settings |= (
        {"privacy.epsilon": scenario.epsilon} if scenario.epsilon else {"training.method": "exact"}
    )
    data = scenario.sample_rows(
        np.random.default_rng([seed, scenario.person_count]), scenario.person_count
    )
    with tempfile.TemporaryDirectory() as output_directory:
        run = fedasd.run(
            "behavioral", data, clients=3, settings=settings, out=output_directory, report=False
        )
        row, probability = run.results.iloc[0], run.model().predict_proba(population[0])[:, 1]
    auc = roc_auc_score(population[1], probability)
    true_values = auc, np.mean((probability >= 0.5) == population[1]), auc
    bounds = np.array([row[[f"{name}_low", f"{name}_high"]] for name in METRICS], float)
    return [
        [low <= true_value <= high, high - low]
        for true_value, (low, high) in zip(true_values, bounds, strict=True)
    ]


if __name__ == "__main__":
    run_count = int(sys.argv[2]) if sys.argv[2:] else 200
    print("Coverage, and then mean width, of", ", ".join(METRICS))
    for scenario in SCENARIOS[sys.argv[1]]:
        population = scenario.sample_rows(np.random.default_rng(0), POPULATION_SIZE)
        tasks = (
            delayed(evaluate_intervals)(seed, scenario, population) for seed in range(run_count)
        )
        means = np.mean(Parallel(-1)(tasks), axis=0)
        print(scenario, *means.T.round(3), flush=True)
