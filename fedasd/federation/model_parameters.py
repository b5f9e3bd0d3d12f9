"""The constraints on a query parameter that is a `ModelBatch`."""

from dataclasses import dataclass

from fedasd.cohort import Layout
from fedasd.federation.parameters import FLOAT, INTEGER, ArraySpec, ParameterSpecs, QueryScope
from fedasd.models import build_learner
from fedasd.models.batch import FINAL_FOLD, ModelBatch
from fedasd.study import Study
from fedasd.study.design_columns import list_slope_columns


@dataclass(frozen=True)
class DigestSpec:
    """A model whose digest the approved study names."""

    digest: str

    def find_violation(self, value: ModelBatch) -> str | None:
        is_approved = value.compute_digest() == self.digest
        return None if is_approved else "must be the model that analysis.model names"


def list_folds(scope: QueryScope) -> tuple[int, ...]:
    """Return the study's outer folds, and the fold of the model that trains on all rows."""
    return *range(scope.fold_count), FINAL_FOLD


def count_adjustment_values(study: Study, layout: Layout) -> int:
    """Return the size of one flattened adjustment of the features of `layout`."""
    if study.data.adjust == "none":
        return 0
    term_count = len(study.data.term_names)
    if study.analysis_traits.preserves_label_effect:
        term_count = len(list_slope_columns(study.formula, study.data))
    return (term_count + 2) * layout.width


def declare_model_batch(
    path: str,
    model_count: int,
    study: Study,
    layout: Layout,
    adjustment_size: int,
    class_weight_count: int = 0,
) -> ParameterSpecs:
    """Yield the shape and dtype of each array of the batch at `path`."""
    shapes = {
        **dict.fromkeys(("fold", "inner", "penalty", "people", "threshold"), ()),
        **dict.fromkeys(("mean", "inverse_scale"), (layout.width,)),
        "weights": (build_learner(study, layout).weight_count,),
        "calibration": (2,),
        "adjustment": (adjustment_size,),
        "class_weights": (class_weight_count,),
    }
    for name, shape in shapes.items():
        dtypes = {"fold": INTEGER, "inner": INTEGER, "people": FLOAT + INTEGER}.get(name, FLOAT)
        yield f"{path}.{name}", ArraySpec((model_count, *shape), dtypes)


def declare_single_model(path: str, scope: QueryScope) -> ParameterSpecs:
    """Yield the constraints on a batch of one model, which a validation's study names."""
    study, layout = scope.study, scope.layout
    yield from declare_model_batch(path, 1, study, layout, count_adjustment_values(study, layout))
    if study.analysis.model:
        yield path, DigestSpec(study.analysis.model)
