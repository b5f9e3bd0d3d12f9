"""The solver of a private study: fit one model, and test it on persons whom it has not seen."""

from dataclasses import replace

import numpy as np

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.prediction.arms import FEDERATED, LOCAL
from fedasd.analyses.prediction.evaluated_model import EvaluatedModel, get_saved_model
from fedasd.analyses.prediction.model_coefficients import build_equation_rows
from fedasd.analyses.prediction.private.calibration import TrainingScores, calibrate_model
from fedasd.analyses.prediction.private.fitting import fit_private_model
from fedasd.analyses.prediction.private.one_step import PrivateFit
from fedasd.analyses.prediction.private.preview import add_preview
from fedasd.data.folds import PRIVATE_TEST_FRACTION
from fedasd.evaluation.noisy import (
    SD_PER_GEOMETRIC_MEAN,
    PrivateTest,
    ValueDistribution,
    evaluate_model_privately,
    measure_distribution,
)
from fedasd.evaluation.noisy_queries import ScoredModel
from fedasd.families.metrics import MIN_RANK_SCALE
from fedasd.federation.session import QuerySession
from fedasd.models.batch import ModelBatch
from fedasd.statistics.label_sums import LabelSummary
from fedasd.statistics.table_one.noisy import estimate_table_one
from fedasd.study import Study

MEASURED_LOG_SD_ERROR = 0.25  # in the log of the scores' SD, where the fit has measured it


def solve_privately(
    session: QuerySession, study: Study, context: FederationContext
) -> EvaluatedModel:
    """Fit or load the model, and evaluate it. The model is final before its test."""
    fit = (
        PrivateFit(ScoredModel(get_saved_model(context)))
        if study.is_validation
        else fit_private_model(session, study, context)
    )
    labels = context.census.labels
    test = _prepare_test(session, fit, labels)
    if TrainingScores in session.plan:
        test = calibrate_model(session, test, labels)
    performance = evaluate_model_privately(session, FEDERATED.name, test)
    result = Result(estimate_table_one(session, labels))
    evaluated = EvaluatedModel(result, performance, {FEDERATED.name: replace(context.traffic)})
    if study.is_validation:
        return evaluated
    model, details = (
        test.model.batch,
        {"tested_fraction": round(test.tested_count / test.person_count, 9)},
    )
    tables = {"equation": build_equation_rows(study, context.layout, model)}
    result += Result(tables, details=details, model=model)
    if context.load_exact_reference:
        return add_preview(
            replace(evaluated, result=result), test.model, context.load_exact_reference()
        )
    notes = tuple(map(_explain_omitted_baseline, study.evaluation.baselines))
    return replace(evaluated, result=replace(result, notes=notes))


def _prepare_test(session: QuerySession, fit: PrivateFit, labels: LabelSummary) -> PrivateTest:
    """Measure where the scores lie, over the persons whom the plan gives that statistic."""
    study, model, person_count = labels.study, fit.model.batch, labels.person_count
    has_holdout = not (study.is_validation or study.tests_every_person)
    output_means, output_sd = _guess_outputs(study, model)
    guess = study.family.guess_test_values(
        output_means, fit.output_sd or output_sd, labels.mean, labels.sd
    )
    is_measured = fit.output_sd is not None and study.family.test_value_count == 1
    distribution = measure_distribution(
        session,
        fit.model,
        ValueDistribution(*guess),
        MEASURED_LOG_SD_ERROR if is_measured else 1.0,
        model.people[0] if has_holdout else person_count,
    )
    tested_count = person_count * (PRIVATE_TEST_FRACTION if has_holdout else 1)
    return PrivateTest(fit.model, distribution, person_count, tested_count, fit.variance_factor)


def _guess_outputs(study: Study, model: ModelBatch) -> tuple[np.ndarray, float]:
    """Return the outputs' approximate means (outputs,) and SD, from the model alone."""
    output_count, default_sd = study.family.output_count, SD_PER_GEOMETRIC_MEAN
    if study.is_network:
        return np.full(output_count, model.threshold[0] * study.is_validation), default_sd
    (slope, shift), weights = model.calibration[0], model.weights.reshape(output_count, -1)
    means = slope * weights[:, -1] + shift  # the features are centred
    if not study.is_validation:
        return means, default_sd
    # A strong penalty can narrow a saved model's scores far more than `ScoreDispersion` corrects.
    sd = slope * np.linalg.norm(weights[:, :-1]) / output_count**0.5
    if study.data.scaling == "shared":  # between independent and identical features of unit norm
        sd /= weights.shape[1] ** 0.25
    return means, float(np.clip(sd, MIN_RANK_SCALE, default_sd))


def _explain_omitted_baseline(baseline: str) -> str:
    reason = (
        "one person can change a site's own model, and so everyone's score there"
        if baseline == LOCAL.name
        else "a private study spends its whole budget on one model"
    )
    return f"The {baseline} baseline is left out: {reason}."
