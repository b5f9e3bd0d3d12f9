"""Measure the accuracy lost to differential privacy.

Usage: `python -m experiments.private_accuracy DATA [NAME...]`.

Each value is the model's noise-free score on persons whom it has not seen, averaged over 20 seeds.
The default settings were tuned with other seeds, but on the same data.
"""

import sys
from pathlib import Path

import fedasd

SEEDS = list(range(20))
EPSILONS = [1, 2, 4, 8]
METRICS = ["accuracy", "auc", "auc_within_site"]
OUTPUT_DIRECTORY = Path("runs/privacy")
# Name -> (built-in study, data path, clients, additional settings).
STUDIES = {
    "polish": (
        "behavioral",
        "screening/polish-qchat25.sav",
        3,
        {"data.label": "group", "data.positive": 1},
    ),
    "competition": ("behavioral", "screening/competition-train.csv", 3, {}),
    "abide": ("abide", "abide", "sites", {"evaluation.baselines": ["pooled", "local"]}),
    "smiles": (
        "facial",
        "faces/smiles",
        3,
        {"data.positive": "smiling", "sweep.privacy.epsilon": [2, 8]},
    ),
}


def report_study(name: str, data_directory: Path) -> None:
    """Print one study's mean accuracy and AUC, for each arm and ε."""
    study, path, clients, study_settings = STUDIES[name]
    settings = {"sweep.seed": SEEDS, "sweep.privacy.epsilon": EPSILONS} | study_settings
    run = fedasd.run(
        study,
        data_directory / path,
        clients=clients,
        settings=settings,
        out=OUTPUT_DIRECTORY / name,
    )
    results = run.results.query("arm != 'federated'")
    by_arm = results.drop_duplicates(["arm", "epsilon", "seed"]).groupby(
        ["arm", "epsilon"], dropna=False
    )
    print(name, by_arm[METRICS].agg(["mean", "sem"]).round(4).to_string(), sep="\n")
    # The held-out rows do not depend on the client count, so one client's exact arm is pooled.
    settings |= {"sweep.privacy.epsilon": EPSILONS[-1:], "evaluation.baselines": ["pooled"]}
    pooled_run = fedasd.run(
        study,
        data_directory / path,
        clients=1,
        settings=settings,
        out=OUTPUT_DIRECTORY / f"{name}-pooled",
        report=False,
    )
    print(
        "pooled",
        pooled_run.results.query("arm == 'exact'")[["accuracy", "auc"]].mean().round(4).to_dict(),
    )


if __name__ == "__main__":
    for name in sys.argv[2:] or STUDIES:
        report_study(name, Path(sys.argv[1]))
