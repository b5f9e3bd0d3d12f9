"""Generated multi-site data, and its meta-analysis by statsmodels."""

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.sandwich_covariance import cov_cluster

FEATURES = ["y0", "y1"]
SETTINGS = {"analysis.kind": "associate", "data.features": FEATURES, "data.id": "id"}
META_COLUMNS = ["meta_estimate", "meta_se", "tau2"]


def generate_sites(site_count=6, visit_count=1, seed=0):
    """Return sites of 30, 32, 34... persons. The label's effect on y0 differs between them."""
    rng, sizes = np.random.default_rng(seed), 30 + 2 * np.arange(site_count)
    persons = np.repeat(np.arange(sizes.sum()), visit_count)
    site_indices = np.repeat(np.arange(site_count), sizes)[persons]
    frame = pd.DataFrame({"id": persons, "site": np.array(list("abcdefghij"))[site_indices]})
    frame["label"], frame["years"] = persons % 2, rng.uniform(0, 4, len(frame))
    for name, effects in zip(FEATURES, (0.4 + 4 * (site_indices == 0), 0), strict=True):
        noise = rng.normal(size=sizes.sum())[persons] + 0.5 * rng.normal(size=len(frame))
        values = 10 + site_indices + effects * frame.label + 0.3 * frame.years + noise
        frame[name] = values.where(rng.random(len(frame)) > 0.1)
    return frame


def fit_sites(frame, response, terms, term="label"):
    """Return each site's `estimate` and `se` of `term`, clustered by `id` where it repeats."""
    results = {}
    for site, rows in frame.dropna(subset=response).groupby("site"):
        fit, person_count = smf.ols(f"{response} ~ {terms}", rows).fit(), rows.id.nunique()
        covariance = fit.cov_params().values
        if person_count < len(rows):
            covariance = cov_cluster(fit, pd.factorize(rows.id)[0], use_correction=False)
            covariance *= person_count / (person_count - len(fit.params))
        errors = pd.Series(np.sqrt(covariance.diagonal()), fit.params.index)
        results[site] = fit.params[term], errors[term]
    return pd.DataFrame.from_dict(results, "index", columns=["estimate", "se"])


def combine_sites(site_fits):
    """Return the values of `META_COLUMNS`. statsmodels does not truncate its variance at 0."""
    with np.errstate(invalid="ignore"):
        result = combine_effects(site_fits.estimate.values, site_fits.se.values**2, method_re="dl")
    if result.tau2 <= 0:
        return [result.mean_effect_fe, result.sd_eff_w_fe, 0]
    return [result.mean_effect_re, result.sd_eff_w_re, result.tau2]
