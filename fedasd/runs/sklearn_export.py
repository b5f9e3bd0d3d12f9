"""A saved model as a fitted scikit-learn estimator."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

from fedasd.data.diagnostics import ExclusionReason
from fedasd.errors import FedasdError
from fedasd.runs.harmonization import find_site_effects
from fedasd.runs.model_file import SavedModel
from fedasd.runs.predict import READABLE_REASONS, get_source_name, read_inputs, score_dataset
from fedasd.runs.predictions import Predictions


class FittedEstimator(BaseEstimator):
    """A trained model. Its methods take a table as in training, or an array of its features."""

    def __init__(self, model: SavedModel, site: str | None = None) -> None:
        self.model, self.site = model, site

    def __repr__(self) -> str:
        return f"{type(self).__name__}(model={self.model.study.model.kind!r}, site={self.site!r})"

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    @property
    def n_features_in_(self) -> int:
        """The number of columns of an input array."""
        return len(self.model.feature_names)

    def fit(self, inputs: Any, labels: Any = None) -> NoReturn:
        """Raise, since a cross-validation of the trained model would test its training rows."""
        raise FedasdError(
            "The estimator is already trained, and cannot be refitted. Train with fedasd.run, or "
            "wrap it in sklearn.frozen.FrozenEstimator to make `fit` do nothing."
        )

    def _compute_predictions(self, inputs: Any) -> Predictions:
        if isinstance(inputs, list) and all(isinstance(row, list) for row in inputs):
            inputs = np.asarray(inputs, float)
        dataset = read_inputs(self.model, inputs)
        # scikit-learn's metrics reject NaN, so a row is imputed however many values it lacks.
        is_imputed = np.isin(dataset.exclusion_reasons, READABLE_REASONS)
        is_imputed &= ~np.isnan(dataset.cohort.design_matrix).any(axis=1)
        reasons = np.where(is_imputed, ExclusionReason.USED, dataset.exclusion_reasons)
        site = self.site or get_source_name(inputs)
        return score_dataset(self.model, replace(dataset, reason_codes=reasons), site)


class FittedRegressor(RegressorMixin, FittedEstimator):
    """A trained model of a continuous label."""

    def predict(self, inputs: Any) -> np.ndarray:
        """Return the predicted values (rows,)."""
        return self._compute_predictions(inputs).logits


class FittedClassifier(ClassifierMixin, FittedEstimator):
    """A trained model of a binary or a multiclass label."""

    @property
    def classes_(self) -> np.ndarray:
        """The classes in ascending order, which scikit-learn's metrics assume."""
        return np.sort(self._list_classes())

    def predict_proba(self, inputs: Any) -> np.ndarray:
        """Return probabilities (rows, classes), in the order of `classes_`."""
        probabilities = self._compute_predictions(inputs).compute_probabilities()
        return probabilities[:, np.argsort(self._list_classes())]

    def predict(self, inputs: Any) -> np.ndarray:
        """Return each row's class, at the model's own threshold if the label is binary."""
        predictions = self._compute_predictions(inputs)
        if excluded_count := np.count_nonzero(~predictions.dataset.usable_mask):
            raise FedasdError(
                f"{excluded_count} rows have no prediction. Remove the rows for which "
                "model.predict gives a reason."
            )
        family = self.model.study.family
        columns = family.build_prediction_columns(predictions.logits, predictions.threshold)
        return columns["prediction"].astype(self.classes_.dtype)

    def _list_classes(self) -> np.ndarray:
        """Return the classes in the model's order, as integers if all are."""
        classes = np.array(self.model.study.family.classes or (0, 1))
        with suppress(ValueError):
            return classes.astype(int)
        return classes


def build_estimator(model: SavedModel, site: str | None) -> FittedEstimator:
    """Return the classifier or regressor of `model`. `site` is that of inputs that name none."""
    model.require_predictor()
    if site is not None:
        site = str(site)
        find_site_effects(model, site)
    is_classifier = model.study.family.class_count > 1
    return (FittedClassifier if is_classifier else FittedRegressor)(model, site)
