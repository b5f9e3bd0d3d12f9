"""The `site` baseline, which predicts each site's prevalence or mean label."""

from dataclasses import dataclass

import numpy as np

from fedasd.analyses.prediction.arms import SITE
from fedasd.analyses.prediction.queries.fit_local import SiteCount
from fedasd.evaluation.score_store import create_empty_scores, store_scores
from fedasd.federation.parameters import FloatSpec, ParameterSpecs, QueryScope
from fedasd.federation.query import Query
from fedasd.federation.site import Site


@dataclass(frozen=True)
class ScoreByPrevalence(Query[SiteCount], wire_name="ScoreByPrevalence"):
    """Nothing itself. If the centres' labels differ, each scores its rows by its own prevalence or
    mean, so that the sums for the metrics show those roughly, without names."""

    label_mean: float = 0.0  # of a continuous label: the prediction of a site without training rows
    threshold: float = 0.0  # a logit

    def declare_parameters(self, scope: QueryScope) -> ParameterSpecs:
        yield "label_mean", FloatSpec()
        yield "threshold", FloatSpec()

    def compute(self, site: Site) -> SiteCount:
        scores = create_empty_scores(site)
        for fold in site.folds.tested_folds:
            labels = site.cohort.outcome[site.folds.outer != fold]
            baseline = site.study.family.compute_site_baseline(labels, self.label_mean)
            scores[site.folds.outer == fold, :-1] = baseline
        scores[:, -1] = self.threshold
        store_scores(site, SITE.name, scores)
        return SiteCount(np.array(1))
