"""One sweep point of `associate`, with the estimator that the study's mechanism allows."""

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.associate.exact import estimate_exactly, plan_exact_estimator
from fedasd.analyses.associate.private.estimator import (
    estimate_privately,
    plan_private_estimator,
    require_private_formula,
)
from fedasd.analyses.associate.table import build_tables
from fedasd.errors import RequestRejectedError
from fedasd.federation.parameters import QueryScope
from fedasd.federation.plan import PlanEntry
from fedasd.federation.session import QuerySession
from fedasd.statistics.feature_adjustment import require_unsplit_sites
from fedasd.study import Study


def validate(study: Study) -> None:
    """Reject a study that has no single slope for the label, or that would adjust twice."""
    if study.family.has_listed_classes and study.formula.uses_label:
        raise RequestRejectedError(
            "`associate` takes a binary or a continuous label. Pick two classes in data.keep."
        )
    if study.data.adjust == "regress":
        raise RequestRejectedError(
            "`associate` adjusts for data.covariates already. Remove data.adjust."
        )
    if study.is_private:
        require_private_formula(study)
    require_unsplit_sites(study)


def plan_queries(scope: QueryScope) -> list[PlanEntry]:
    """Return the entries of the study's estimator."""
    return (
        plan_private_estimator(scope.study)
        if scope.study.is_private
        else plan_exact_estimator(scope)
    )


def analyse(session: QuerySession, study: Study, context: FederationContext) -> Result:
    """Regress each feature on the terms of `study.formula`."""
    estimate_coefficients = estimate_privately if study.is_private else estimate_exactly
    estimates = estimate_coefficients(session, study, context)
    tables = build_tables(context.layout.feature_names, estimates, study)
    return Result(tables, estimates.notes, estimates.warnings, estimates.details)
