"""Measure how often the check of labels and units stops a study, rightly and wrongly.

Usage: `python -m experiments.site_consistency`.
"""

from dataclasses import replace

import numpy as np

from fedasd.cohort import Cohort, Layout
from fedasd.errors import FedasdError
from fedasd.statistics.site_consistency import require_consistent_sites
from fedasd.study import Study

FILE_COUNT = 500
# Name -> (sites, persons per site, columns, visits, the class difference in each column's SDs).
DESIGNS = {
    "no effect, 3 x 80": (3, 80, 10, 1, 0.0),
    "no effect, 2 x 10, 200 columns": (2, 10, 200, 1, 0.0),
    "no effect, 20 x 15, 50 columns": (20, 15, 50, 1, 0.0),
    "no effect, 4 x 30, 5 visits": (4, 30, 10, 5, 0.0),
    "weak effect, 3 x 80": (3, 80, 10, 1, 0.3),
    "weak effect, 10 x 80": (10, 80, 10, 1, 0.3),
    "strong effect, 3 x 80": (3, 80, 10, 1, 0.8),
    "strong effect, 3 x 500": (3, 500, 10, 1, 0.8),
}


def generate_cohort(rng: np.random.Generator, design: tuple[int, int, int, int, float]) -> Cohort:
    """Draw sites with their own prevalence and shifts. Half of the columns are log-normal."""
    site_count, site_size, width, visit_count, effect = design
    sites = np.repeat(np.arange(site_count), site_size)
    labels = rng.random(len(sites)) < rng.uniform(0.3, 0.7, site_count)[sites]
    values = rng.standard_normal((len(sites), width)) + effect * labels[:, None]
    values += rng.normal(0, 0.3, (site_count, width))[sites]
    persons = np.repeat(np.arange(len(sites)), visit_count)
    values = values[persons] + rng.normal(0, 0.1, (len(persons), width))
    values = np.where(np.arange(width) % 2, np.exp(values), 100 + 15 * values)
    site_names = tuple(f"site{index}" for index in range(site_count))
    cohort = Cohort.from_outcome(
        labels[persons], groups=persons, sites=sites[persons], site_names=site_names
    )
    return cohort.with_block(Layout.table([f"x{index}" for index in range(width)]), values)


def run_check(cohort: Cohort) -> str:
    """Return the check's error message, which is empty if the study may run."""
    try:
        require_consistent_sites(Study(), cohort)
    except FedasdError as error:
        return str(error)
    return ""


def report_design(name: str) -> None:
    """Print the fractions of files that stop as drawn, and with a fault at the last site."""
    rng, outcomes = np.random.default_rng(0), []
    for _ in range(FILE_COUNT):
        cohort = generate_cohort(rng, DESIGNS[name])
        is_faulty = cohort.sites == cohort.sites.max()
        features = cohort.features.copy()
        features[is_faulty, 0] *= 2.54
        messages = [
            run_check(replace(cohort, outcome=np.abs(cohort.outcome - is_faulty))),
            run_check(replace(cohort, blocks=()).with_block(cohort.layout, features)),
        ]
        is_named = [message.startswith(f"At {cohort.site_names[-1]},") for message in messages]
        is_misnamed = bool(messages[0]) and not is_named[0]
        outcomes.append([bool(run_check(cohort)), *is_named, is_misnamed])
    template = "{}: false stops {:.1%}; reversed {:.1%}; other unit {:.1%}; other site named {:.1%}"
    print(template.format(name, *np.mean(outcomes, axis=0)))


if __name__ == "__main__":
    for design_name in DESIGNS:
        report_design(design_name)
