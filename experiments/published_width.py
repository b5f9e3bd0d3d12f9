"""Train ASD-GANNet on a GPU at its published widths and rates, pooled, on the 80/20 split.

`python -m experiments.published_width DATA [--epochs N] [--gan-epochs N]`. The paper has 5,000 of
each. Only the last epoch is scored, and there is no refit on all rows.
"""

import argparse
import time
import tomllib
from pathlib import Path

from fedasd.analyses.prediction import pool
from fedasd.data import folds
from fedasd.evaluation.local import estimate_local_metrics
from fedasd.families.binomial import SENSITIVITY, SPECIFICITY
from fedasd.families.metrics import ACCURACY, AUC, HeldOutPredictions
from fedasd.federation.site import Site
from fedasd.models.resources import use_single_thread
from fedasd.runs import inputs

DIRECTORY = Path(__file__).parent
METRICS = ACCURACY, SENSITIVITY, SPECIFICITY, AUC


def evaluate_pooled_model(data_directory, settings):
    """Return each metric with its 95% interval, and the seconds that training took."""
    study_inputs = inputs.load_inputs(
        DIRECTORY / "second-paper/split.toml", data_directory, 1, settings
    )
    study = study_inputs.sweep.points[0]
    cohort = study_inputs.get_dataset(study).drop_excluded_rows().cohort
    cohort, fold_assignment = folds.assign_folds(cohort, study, folds.list_present_sites(cohort))
    start = time.perf_counter()
    with use_single_thread([study]):
        scores = pool(Site("pooled", study, cohort, fold_assignment))["pooled"]
    seconds = time.perf_counter() - start
    is_tested = fold_assignment.outer == 0
    predictions = HeldOutPredictions.from_scores(
        scores[None, is_tested], cohort.outcome[is_tested], cohort.groups[is_tested]
    )
    return estimate_local_metrics(study.family, predictions, METRICS)[0], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=5000)
    parser.add_argument("--gan-epochs", type=int, default=5000)
    arguments = parser.parse_args()
    settings = tomllib.loads((DIRECTORY / "profiles.toml").read_text())["full"]
    # One round, so that Adam keeps its state throughout, as in pooled training.
    settings |= {"training.rounds": 1, "training.epochs": arguments.epochs}
    settings |= {"augment.epochs": arguments.gan_epochs, "evaluation.baselines": ["pooled"]}
    classifier_settings = {
        key: value for key, value in settings.items() if not key.startswith("augment")
    }
    for generated_count, run_settings in ((0, classifier_settings), (2000, settings)):
        run_settings["augment.samples"] = generated_count
        estimates, seconds = evaluate_pooled_model(arguments.data / "abide", run_settings)
        cells = ["{:.3f} ({:.3f} to {:.3f})".format(*interval) for interval in estimates]
        cells = [f"{generated_count} generated rows", *cells, f"{seconds:.0f} s"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
