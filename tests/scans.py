"""Generated scans, and writers of their file formats."""

import numpy as np
import pandas as pd
from nibabel import cifti2

from tests.support import read_dataset

REGION_NAMES = list("abcdef")
UPPER_INDICES = np.triu_indices(6, 1)


def generate_series(seed, region_count=6, time_point_count=40):
    return np.random.default_rng(seed).standard_normal((time_point_count, region_count))


def read_pearson(directory, **settings):
    return read_dataset("abide", directory, data__connectivity="pearson", **settings)


def compute_mean_correlations(*seeds):
    return np.mean([np.corrcoef(generate_series(seed).T)[UPPER_INDICES] for seed in seeds], axis=0)


def compute_fisher_z(series, diagonal):
    matrix = np.arctanh(np.corrcoef(series.T) - np.eye(6))
    np.fill_diagonal(matrix, diagonal)
    return matrix


def write_tsv(path, values, column_names=REGION_NAMES):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(values, columns=column_names).to_csv(path, sep="\t", index=False, na_rep="n/a")


def write_phenotype_table(directory, person_count=20):
    directory.mkdir(exist_ok=True)
    table = pd.DataFrame({"id": range(person_count), "label": np.arange(person_count) % 2})
    table.to_csv(directory / "phenotypes.csv")


def build_parcel_axis(names=REGION_NAMES):
    return cifti2.ParcelsAxis.from_brain_models(
        [
            (name, cifti2.BrainModelAxis.from_surface([vertex], len(names), "CortexLeft"))
            for vertex, name in enumerate(names)
        ]
    )


def write_cifti(path, values, axes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cifti2.Cifti2Image(values, axes).to_bytes())


def write_ptseries(path, series, names=REGION_NAMES):
    write_cifti(path, series, (cifti2.SeriesAxis(0, 2, len(series)), build_parcel_axis(names)))


def write_pconn(path, matrix):
    write_cifti(path, matrix, (build_parcel_axis(), build_parcel_axis()))
