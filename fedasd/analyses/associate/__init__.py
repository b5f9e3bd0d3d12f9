"""The analysis `associate`: a linear model of each feature, by default on the label and site."""

from fedasd.analyses.associate.presentation import methods, page, summary
from fedasd.analyses.associate.workflow import analyse, plan_queries, validate

__all__ = ["SETTINGS", "analyse", "methods", "page", "plan_queries", "summary", "validate"]

SETTINGS = ("analysis.formula", "data.adjust")
