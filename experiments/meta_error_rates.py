"""Estimate how often the pooled model and the meta-analysis reject a mean effect of 0.

`python -m experiments.meta_error_rates [FEATURES]`. Each generated feature is one replicate.
"""

import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import fedasd

SIGNIFICANCE_LEVEL = 0.05
SITE_COUNTS, VISIT_COUNTS = (3, 5, 17), (1, 3)
BETWEEN_SITE_SDS = (0.0, 0.4)  # of the label's effect; a row's SD is 1


def estimate_rejection_rates(rng, site_count, visit_count, between_site_sd, feature_count):
    """Return the rates of `p` and `meta_p`, at sites of 20 to 100 people."""
    sizes = np.geomspace(20, 100, site_count).round().astype(int)
    persons = np.repeat(np.arange(sizes.sum()), visit_count)
    sites, labels = np.repeat(np.arange(site_count), sizes)[persons], persons % 2
    values = 0.8 * rng.normal(size=(sizes.sum(), feature_count))[persons]
    values += 0.6 * rng.normal(size=values.shape)
    values += (
        between_site_sd * rng.normal(size=(site_count, feature_count))[sites] * labels[:, None]
    )
    columns = {
        "id": persons,
        "site": sites,
        "label": labels,
        "years": rng.uniform(0, 4, len(sites)),
    }
    frame = pd.concat([pd.DataFrame(columns), pd.DataFrame(values).add_prefix("x")], axis=1)
    settings = {
        "analysis.kind": "associate",
        "analysis.formula": "label + years + site",
        "data.features": ["x*"],
        "data.id": "id",
        "data.site": "site",
    }
    with TemporaryDirectory() as directory:
        options = {"clients": "sites", "out": Path(directory, "run"), "report": False}
        table = fedasd.run("behavioral", frame, settings=settings, **options).table("associations")
    return (table[["p", "meta_p"]] < SIGNIFICANCE_LEVEL).mean()


def print_rejection_rates(feature_count=1000):
    """Print one line for each combination of sites, visits and heterogeneity."""
    rng = np.random.default_rng(0)
    print("sites visits between-site SD  pooled   meta")
    for case in product(SITE_COUNTS, VISIT_COUNTS, BETWEEN_SITE_SDS):
        rates = estimate_rejection_rates(rng, *case, feature_count)
        print("{:5} {:6} {:15} {:7.3f} {:6.3f}".format(*case, *rates), flush=True)


if __name__ == "__main__":
    print_rejection_rates(*map(int, sys.argv[1:]))
