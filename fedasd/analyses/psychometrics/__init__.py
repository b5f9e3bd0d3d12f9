"""The analysis `psychometrics`: the reliability, structure and cut-offs of a questionnaire."""

from fedasd.analyses.psychometrics.presentation import methods, page, summary
from fedasd.analyses.psychometrics.workflow import analyse, plan_queries, validate

__all__ = ["SETTINGS", "analyse", "methods", "page", "plan_queries", "summary", "validate"]

SETTINGS = ("data.reverse",)
