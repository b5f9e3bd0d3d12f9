"""Reference results from pandas, scikit-learn and statsmodels. Nothing here imports fedasd."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from scipy.stats import rankdata
from scipy.stats import t as student_t
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GroupKFold
from statsmodels.discrete.discrete_model import Logit
from statsmodels.regression.linear_model import OLS
from statsmodels.stats.sandwich_covariance import cov_cluster

# Each takes `Predictions`. The keys are the columns of results.csv.
METRIC_FUNCTIONS = {
    "auc": lambda data: metrics.roc_auc_score(data.indicators, data.values),
    "accuracy": lambda data: metrics.accuracy_score(data.target, data.classes),
    "balanced_accuracy": lambda data: metrics.balanced_accuracy_score(data.target, data.classes),
    "sensitivity": lambda data: np.mean(data.classes[data.target == 1] == 1),
    "specificity": lambda data: np.mean(data.classes[data.target == 0] == 0),
    "brier": lambda data: metrics.brier_score_loss(data.target, data.values[:, 1]),
    "log_loss": lambda data: metrics.log_loss(data.target, data.values),
    "r2": lambda data: metrics.r2_score(data.target, data.values),
    "mae": lambda data: metrics.mean_absolute_error(data.target, data.values),
    "rmse": lambda data: metrics.root_mean_squared_error(data.target, data.values),
}


@dataclass(frozen=True)
class Predictions:
    """Each row's target, and its predicted number (rows,) or probabilities (rows, classes)."""

    target: np.ndarray
    values: np.ndarray
    person_indices: np.ndarray
    threshold: float | None  # only for a binary outcome

    @property
    def indicators(self):
        return np.eye(self.values.shape[1], dtype=int)[self.target]

    @property
    def classes(self):
        if self.threshold is None:
            return self.values.argmax(axis=1)
        return (self.values[:, 1] >= self.threshold).astype(int)

    def select_rows(self, row_mask):
        names = "target", "values", "person_indices"
        return replace(self, **{name: getattr(self, name)[row_mask] for name in names})

    def compute_metric(self, name):
        return METRIC_FUNCTIONS[name](self)

    def compute_standard_error(self, name):
        """Return the standard error of the metric `name`, clustered by person."""
        influences = INFLUENCE_FUNCTIONS[name](self)
        person_sums = np.bincount(self.person_indices, influences - influences.mean())
        return np.linalg.norm(person_sums) / len(influences)


def compute_auc_influences(data):
    """Return DeLong's influence of each row on the mean of the one-versus-rest AUCs."""
    influences = np.zeros(data.values.shape)
    for index, scores in enumerate(data.values.T):
        ranks, is_member = rankdata(scores), data.target == index
        for row_mask, sign in (is_member, 1), (~is_member, -1):
            placements = (ranks[row_mask] - rankdata(scores[row_mask])) / np.sum(~row_mask)
            influences[row_mask, index] = sign * (placements - placements.mean()) / row_mask.mean()
    return influences.mean(axis=1)


def compute_r2_influences(data):
    squared_errors = (data.target - data.values) ** 2
    squared_deviations = (data.target - data.target.mean()) ** 2
    variance = squared_deviations.mean()
    return (squared_deviations * squared_errors.mean() / variance - squared_errors) / variance


def compute_rmse_influences(data):
    squared_errors = (data.target - data.values) ** 2
    return squared_errors / (2 * np.sqrt(squared_errors.mean()))


# Each gives the rows' influences (rows,) on a metric, up to an additive constant.
INFLUENCE_FUNCTIONS = {
    "auc": compute_auc_influences,
    "accuracy": lambda data: (data.target == data.classes).astype(float),
    "r2": compute_r2_influences,
    "rmse": compute_rmse_influences,
}


def fit_linear_model(sample, features, target):
    """Fit a logistic or linear model whose penalty is negligible at these sample sizes."""
    return (LogisticRegression() if sample.class_names else Ridge()).fit(features, target)


def predict_out_of_fold(sample, feature_names):
    """Return cross-validated predictions, with all of a person's rows in one fold."""
    frame, class_count = sample.frame, len(sample.class_names)
    features, target = impute_features(sample, feature_names), frame.target.to_numpy()
    values = np.zeros((len(frame), class_count) if class_count else len(frame))
    for training_rows, test_rows in GroupKFold(3).split(features, groups=frame.id):
        model = fit_linear_model(sample, features[training_rows], target[training_rows])
        predict = model.predict_proba if class_count else model.predict
        values[test_rows] = predict(features[test_rows])
    return values


def predict_in_sample(sample, feature_names):
    """Return the predictions of a model that is fitted on all rows."""
    features = impute_features(sample, feature_names)
    model = fit_linear_model(sample, features, sample.frame.target)
    return model.predict_proba(features) if sample.class_names else model.predict(features)


def impute_features(sample, feature_names):
    """Return the centred features (rows, features), with the mean for a missing value."""
    features = sample.frame[feature_names]
    return (features - features.mean()).fillna(0).to_numpy()


def apply_equation(sample, equation):
    """Return the predictions that a reader would compute by hand from equation.csv."""

    def compute_scores(rows):
        terms = rows.set_index("term")
        columns = sample.frame.assign(**{"(intercept)": 1.0})[terms.index].to_numpy(float)
        columns = np.where(np.isnan(columns), terms.if_missing.to_numpy(float), columns)
        return columns @ terms.coefficient.to_numpy()

    if "class" in equation:
        scores = [compute_scores(equation[equation["class"] == c]) for c in sample.class_names]
        return softmax(np.column_stack(scores), axis=1)
    scores = compute_scores(equation)
    return expit(np.column_stack([-scores, scores])) if sample.class_names else scores


def fit_regression(model_type, sample, response, predictors):
    """Fit on the complete rows with site intercepts, clustering by person if persons repeat."""
    frame = sample.frame.dropna(subset=[response, *predictors])
    design = frame[list(predictors)].join(pd.get_dummies(frame.site, dtype=float))
    options = {} if model_type is OLS else {"disp": False}
    if sample.has_repeated_persons:
        options |= {"cov_type": "cluster", "cov_kwds": {"groups": pd.factorize(frame.id)[0]}}
    return model_type(frame[response], design).fit(**options)


def estimate_associations(sample, feature_names):
    """Return the label's slope in each feature's least-squares model, indexed by feature."""
    rows = {}
    for name in feature_names:
        fit = fit_regression(OLS, sample, name, ["target", *sample.covariates])
        rows[name] = fit.nobs, fit.params.target, fit.bse.target, np.sqrt(fit.scale)
    return pd.DataFrame.from_dict(rows, "index", columns=["n", "estimate", "se", "residual_sd"])


def compute_clustered_inference(fit, groups):
    """Return 95% limits and p from the sandwich times G / (G - p), and t on G - p degrees."""
    group_indices, group_values = pd.factorize(groups)
    degrees_of_freedom = len(group_values) - len(fit.params)
    sandwich = cov_cluster(fit, group_indices, use_correction=False)
    errors = np.sqrt(np.diag(sandwich) * len(group_values) / degrees_of_freedom)
    low, high = student_t.interval(0.95, degrees_of_freedom, fit.params, errors)
    p_values = 2 * student_t.sf(np.abs(fit.params / errors), degrees_of_freedom)
    return pd.DataFrame({"low": low, "high": high, "p": p_values}, index=fit.params.index)


def estimate_odds_ratios(sample, feature_names):
    """Return each feature's odds ratio and 95% interval, indexed by feature."""
    fit = fit_regression(Logit, sample, "target", feature_names)
    limits = fit.conf_int()
    if sample.has_repeated_persons:
        limits = compute_clustered_inference(fit, fit.cov_kwds["groups"]).drop(columns="p")
    log_ratios = pd.concat([fit.params, limits], axis=1).loc[feature_names]
    return np.exp(log_ratios).set_axis(["ratio", "ratio_low", "ratio_high"], axis=1)


def aggregate_persons(sample):
    """Return one row per person, with the mean of each numeric column over that person's rows."""
    groups = sample.frame.groupby(["id", "site", "sex"])
    return groups.mean().reset_index()
