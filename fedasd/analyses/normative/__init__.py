"""The analysis `normative`: each feature's distribution among controls, by age and sex."""

from fedasd.analyses.normative.model import build_model
from fedasd.analyses.normative.presentation import methods, page, summary
from fedasd.analyses.normative.queries import tabulate_persons
from fedasd.analyses.normative.workflow import analyse, plan_queries, validate

__all__ = [
    "SETTINGS",
    "analyse",
    "build_model",
    "methods",
    "page",
    "plan_queries",
    "summary",
    "tabulate_persons",
    "validate",
]

SETTINGS = ("analysis.formula", "data.split", "evaluation.folds")
