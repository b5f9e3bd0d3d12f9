"""What a solver hands to the workflow."""

from dataclasses import dataclass

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.errors import FedasdError
from fedasd.evaluation.estimates import PerformanceReport
from fedasd.federation.traffic import Traffic
from fedasd.models.batch import ModelBatch


@dataclass(frozen=True)
class EvaluatedModel:
    """A fitted or saved model, evaluated beside its baselines."""

    result: Result  # the model, and all that does not come from its evaluation
    performance: PerformanceReport
    traffic: dict[str, Traffic]  # by arm; an arm without an entry cost nothing


def get_saved_model(context: FederationContext) -> ModelBatch:
    """Return the model that a validation tests."""
    if context.model is None:
        raise FedasdError("To validate a model, give its .safetensors file in place of the study.")
    return context.model
