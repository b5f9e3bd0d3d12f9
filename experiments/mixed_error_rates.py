"""Estimate how often a mixed model's t test rejects a true null hypothesis, with few sites.

`python -m experiments.mixed_error_rates [FEATURES]`. Each generated feature is one replicate.
"""

import sys
from itertools import product

import numpy as np
from scipy import stats

from fedasd.models.mixed.fitting import fit_by_reml
from fedasd.models.mixed.sums import GroupedDesign, GroupingLevel

SIGNIFICANCE_LEVEL = 0.05
SITE_COUNTS = (3, 5, 10)
BETWEEN_SITE_SDS = (0.0, 0.2, 0.5, 1.0)  # of each random effect; the residual SD is 1
# Whether the tested term has a random slope. `scanner` is constant within a site.
FORMULAS = {"label + (label | site)": True, "scanner + (1 | site)": False}


def estimate_rejection_rate(rng, has_slope, site_count, between_site_sd, feature_count):
    """Return the fraction of features that reject, at sites of 20 to 100 people."""
    sites = np.repeat(np.arange(site_count), np.geomspace(20, 100, site_count).round().astype(int))
    term = rng.integers(0, 2, len(sites)) if has_slope else rng.normal(size=site_count)[sites]
    design = np.column_stack([np.ones(len(sites)), term])
    level_size = 1 + has_slope
    effects = between_site_sd * rng.normal(size=(site_count, feature_count, level_size))
    features = np.matvec(effects[sites], design[:, :level_size])
    features += rng.normal(size=features.shape)
    grouped = GroupedDesign.from_levels(design, [GroupingLevel(sites, design[:, :level_size])])
    fits = fit_by_reml(
        lambda indices, covariances: grouped.compute_sums(features[:, indices], covariances),
        [level_size],
        np.ones((feature_count, 2), bool),
        np.full(feature_count, len(sites) - 2),
        np.array([[0, 1]]),
    )
    t_values = fits.estimates[:, 0] / np.sqrt(fits.covariance[:, 0, 0])
    p_values = 2 * stats.t.sf(np.abs(t_values), fits.degrees_of_freedom[:, 0])
    return (p_values[~np.isnan(p_values)] < SIGNIFICANCE_LEVEL).mean()


def main():
    feature_count = int(sys.argv[1]) if len(sys.argv) > 1 else 2000
    rng = np.random.default_rng(0)
    print("| Formula | Sites |", *(f"SD {sd:g} |" for sd in BETWEEN_SITE_SDS))
    print("|", *["--- |"] * (2 + len(BETWEEN_SITE_SDS)))
    for (formula, has_slope), site_count in product(FORMULAS.items(), SITE_COUNTS):
        rates = [
            estimate_rejection_rate(rng, has_slope, site_count, sd, feature_count)
            for sd in BETWEEN_SITE_SDS
        ]
        escaped_formula = formula.replace("|", r"\|")
        print(f"| `{escaped_formula}` | {site_count} |", *(f"{rate:.3f} |" for rate in rates))


if __name__ == "__main__":
    main()
