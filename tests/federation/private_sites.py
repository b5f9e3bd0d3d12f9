"""Builders of private studies and their sites, for tests that run a statistic at one site."""

from dataclasses import replace

import numpy as np

from fedasd.cohort import Cohort, Layout
from fedasd.data.folds import NEVER_TESTED, Folds
from fedasd.federation.site import Site
from fedasd.study import Study
from tests.support import build_plan

SITE_NAMES = ("first", "second", "third")
TABLE_LAYOUT = Layout.table(list("abcdefg"))


def build_private_study(model_kind="logistic", **privacy):
    """Return a study that holds persons out, unless `privacy` has steps=None."""
    return Study(model={"kind": model_kind}, privacy={"epsilon": 1, "steps": 20} | privacy)


def generate_rows(rng, row_count, width):
    """Return normal features (row_count, width) and binary labels."""
    return rng.standard_normal((row_count, width)), rng.integers(0, 2, row_count)


def build_site(study, layout, features, labels, groups=None, is_tested=False):
    """Return the last site of `SITE_NAMES`. By default each row is one training person."""
    row_count = len(labels)
    groups = np.arange(row_count) if groups is None else groups
    cohort = Cohort.from_outcome(labels, groups=groups).with_block(layout, features)
    outer_folds = np.where(np.broadcast_to(is_tested, row_count), 0, NEVER_TESTED)
    return Site(SITE_NAMES[-1], study, cohort, Folds(outer_folds, np.zeros(row_count, int)))


def build_site_plan(site):
    return build_plan(site.study, site.cohort.layout, SITE_NAMES)


def remove_person(site, group):
    """Return a copy of `site` without the rows of `group`."""
    row_mask = site.cohort.groups != group
    cohort, folds = site.cohort.select_rows(row_mask), site.folds.select_rows(row_mask)
    return replace(site, cohort=cohort, folds=folds)
