"""The analyses `predict` and `validate`: fit or load a model, and evaluate it beside baselines."""

from fedasd.analyses.prediction.arm_training import validate
from fedasd.analyses.prediction.plan import plan_queries
from fedasd.analyses.prediction.presentation import methods, page, summary
from fedasd.analyses.prediction.tables import build_sweep_tables
from fedasd.analyses.prediction.workflow import analyse, pool

__all__ = [
    "SETTINGS",
    "analyse",
    "build_sweep_tables",
    "methods",
    "page",
    "plan_queries",
    "pool",
    "summary",
    "validate",
]

SETTINGS = (
    "model",
    "training",
    "augment",
    "evaluation",
    "privacy",
    "data.scaling",
    "data.adjust",
    "data.split",
    "federation.label_flip",
)
