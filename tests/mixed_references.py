"""Generated longitudinal data, and its mixed models by statsmodels."""

import warnings

import numpy as np
import pandas as pd
import statsmodels.formula.api as smf

FEATURES = ["y0", "y1"]
SETTINGS = {"analysis.kind": "associate", "data.features": FEATURES, "data.id": "id"}


def generate_visits(seed=0, site_count=5, person_count=60):
    """Return 1 to 5 visits of each person. Every level has a random intercept and slope."""
    rng = np.random.default_rng(seed)
    persons = np.repeat(np.arange(person_count), rng.integers(1, 6, person_count))
    frame = pd.DataFrame({"id": persons, "household": persons // 2})
    frame["site"], frame["label"] = frame.household % site_count, rng.integers(0, 2, 999)[persons]
    frame["years"] = rng.uniform(0, 4, len(frame))
    for name in FEATURES:
        values = 10 + 0.5 * frame.label + 0.3 * frame.years + 0.5 * rng.normal(size=len(frame))
        for column in ("id", "household", "site"):
            intercepts, slopes = rng.normal(size=(2, person_count))[:, frame[column]]
            values += intercepts + 0.5 * slopes * frame.years
        frame[name] = values.where(rng.random(len(frame)) > 0.1)
    return frame


def fit_statsmodels(frame, formula, groups, **options):
    """Return the REML fit of the complete rows, with a tighter tolerance than the default."""
    rows = frame.dropna(subset=formula.split()[0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the tolerance is beyond what its line search confirms
        model = smf.mixedlm(formula, rows, groups=groups, **options)
        return model.fit(method="bfgs", gtol=1e-7)


def compute_gls_errors(fit):
    """Return the standard errors as lme4 defines them, at the variances of a statsmodels `fit`.

    Those of statsmodels come from the Hessian of all the parameters, which differs slightly.
    """
    model, information = fit.model, 0
    for index, design in enumerate(model.exog_li):
        covariance = fit.scale * np.eye(len(design))
        if model.k_re:
            covariance += model.exog_re_li[index] @ fit.cov_re.values @ model.exog_re_li[index].T
        for variance, matrices in zip(fit.vcomp, model.exog_vc.mats, strict=True):
            covariance += variance * matrices[index] @ matrices[index].T
        information += design.T @ np.linalg.solve(covariance, design)
    return np.sqrt(np.linalg.inv(information).diagonal())
