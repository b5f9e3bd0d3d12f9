"""`python -m experiments.interaction`: a generated task that no linear model can solve.

Regions 0 to 2 share one signal with regions 3 to 5, under a person's random sign. Regions 6 to 8
and 9 to 11 share a second, under another sign. The label is whether the two signs agree.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedasd

SITE_COUNT, TIME_POINT_COUNT, REGION_COUNT, SIGNAL_SD = 6, 150, 24, 0.7


def write_interaction_task(directory, seed, person_count=900):
    """Write the scans and a phenotype table into `directory`, and return the labels."""
    directory.mkdir()
    rng = np.random.default_rng(seed)
    signs = rng.choice([-1, 1], (person_count, 2))
    for index, (first_sign, second_sign) in enumerate(signs, 1):
        series = rng.standard_normal((TIME_POINT_COUNT, REGION_COUNT))
        signals = SIGNAL_SD * rng.standard_normal((TIME_POINT_COUNT, 2))
        series[:, :12] += signals.repeat(6, axis=1) * np.repeat([1, first_sign, 1, second_sign], 3)
        np.save(directory / f"sub-{index:04}_rois_aal.npy", series)
    labels = (signs[:, 0] == signs[:, 1]).astype(int)
    ids = np.arange(1, person_count + 1)
    sites = [f"site {index % SITE_COUNT}" for index in ids]
    table = pd.DataFrame({"SUB_ID": ids, "SITE_ID": sites, "diagnosis": labels})
    table.to_csv(directory / "phenotypes.csv", index=False)
    return labels


if __name__ == "__main__":
    for seed in range(20, 30):  # the network was developed on other seeds
        with TemporaryDirectory() as temporary_directory:
            data_directory = Path(temporary_directory, "scans")
            write_interaction_task(data_directory, seed)
            settings = {"seed": seed, "evaluation.scheme": "holdout", "evaluation.baselines": []}
            for study in ("abide", "abide-attention"):
                output_directory = Path(temporary_directory, study)
                run = fedasd.run(
                    study, data_directory, settings=settings, out=output_directory, report=False
                )
                print(f"seed {seed}, {study}: AUC {run.results.auc[0]:.3f}", flush=True)
