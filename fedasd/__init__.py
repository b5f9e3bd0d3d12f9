"""Federated learning for autism research, on Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedasd.errors import FedasdError
from fedasd.federation import offline

if TYPE_CHECKING:
    from fedasd.analyses.analysis import Result
    from fedasd.analyses.fitted_model import PersonTable
    from fedasd.federation.query import Query
    from fedasd.federation.statistic import Allowance
    from fedasd.federation.statistic import Statistic as PrivateQuery
    from fedasd.runs.api import Predictor, Run, load_model, run
    from fedasd.runs.comparison import compare

__version__ = "0.3.0"
__all__ = [
    "Allowance",
    "FedasdError",
    "PersonTable",
    "Predictor",
    "PrivateQuery",
    "Query",
    "Result",
    "Run",
    "compare",
    "load_model",
    "run",
]

# Flower reads its environment variables on import, which any module of this package may trigger.
offline.disable_telemetry()

_EXPORT_MODULES = {
    "Allowance": "federation.statistic",
    "PersonTable": "analyses.fitted_model",
    "Predictor": "runs.api",
    "PrivateQuery": "federation.statistic",
    "Query": "federation.query",
    "Result": "analyses.analysis",
    "Run": "runs.api",
    "compare": "runs.comparison",
    "load_model": "runs.api",
    "run": "runs.api",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `fedasd --help` and workers start quickly."""
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'fedasd' has no attribute {name!r}")
    module = import_module(f"fedasd.{_EXPORT_MODULES[name]}")
    return getattr(module, "Statistic" if name == "PrivateQuery" else name)
