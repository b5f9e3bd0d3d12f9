"""The variables that Table 1 describes."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from fedasd.cohort import TERM_PREFIX, Cohort, Layout
from fedasd.study import Data, Study

MAX_INCIDENTAL_FEATURES = 30  # with more, most analyses do not list a table's features
RECOGNISED_CATEGORIES = {"age": (), "sex": ("female", "male"), "motion": ()}


@dataclass(frozen=True)
class Variable:
    """One column of the data: a covariate, a feature, or with neither, the label."""

    name: str
    categories: tuple[str, ...] = ()
    covariate_names: tuple[str, ...] = ()  # its own, or its indicators'
    feature_indices: tuple[int, ...] = ()
    is_optional: bool = False  # no setting names it, so it is omitted if nobody has a value

    def get_values(self, cohort: Cohort) -> np.ndarray:
        """Return each row's number or index into `categories`, and NaN where it is missing."""
        columns = [cohort.get_covariate(name) for name in self.covariate_names]
        columns += [cohort.features[:, index] for index in self.feature_indices]
        if not columns:
            return cohort.outcome
        if len(columns) == 1:
            return columns[0].astype(float)
        return np.column_stack(columns) @ np.arange(1.0, len(columns) + 1)


def list_variables(study: Study, layout: Layout) -> list[Variable]:
    """Return age, sex and motion, a continuous label, the covariates, and a table's features."""
    data = study.data
    variables = [
        Variable(name, values, (name,), is_optional=True)
        for name, values in RECOGNISED_CATEGORIES.items()
    ]
    if study.family.has_label_units:
        variables.append(Variable(get_label_name(data.label), is_optional=True))
    for name in data.covariates:
        if name.casefold() not in RECOGNISED_CATEGORIES or name in data.categories:
            terms = tuple(TERM_PREFIX + term for term in data.list_column_terms(name))
            variables.append(Variable(name, data.categories.get(name, ()), terms))
    column_count = len(data.features) if data.features else layout.table_width
    if study.analysis_traits.lists_all_features or column_count <= MAX_INCIDENTAL_FEATURES:
        variables += list_feature_variables(data, layout)
    return list({variable.name.casefold(): variable for variable in variables}.values())


def get_label_name(column_name: str | None) -> str:
    """Return the name of the label's variable, given data.label."""
    return column_name or "label"


def list_site_variables(study: Study, layout: Layout) -> list[Variable]:
    """Return the variables of the table by site, in which the class is one of them."""
    variables = list_variables(study, layout)
    if study.family.class_count == 1:
        return variables
    return [
        Variable(get_label_name(study.data.label), study.family.class_names, is_optional=True),
        *variables,
    ]


def get_slot_slices(variables: list[Variable], numeric_slot_count: int) -> list[slice]:
    """Return each variable's slice of an axis with one slot for each category."""
    slot_counts = (len(variable.categories) or numeric_slot_count for variable in variables)
    return [slice(*bounds) for bounds in pairwise(accumulate(slot_counts, initial=0))]


def list_feature_variables(data: Data, layout: Layout) -> list[Variable]:
    """Return one variable for each of a table's columns, joining a category's indicators."""
    if not layout.table_width:
        return []
    names = layout.feature_names[: layout.table_width]
    index_by_name = {name: index for index, name in enumerate(names)}
    variables = {index: Variable(name, (), (), (index,)) for name, index in index_by_name.items()}
    for name, categories in data.categories.items():
        terms = dict.fromkeys((name, *data.list_column_terms(name)))
        if indices := tuple(index_by_name[term] for term in terms if term in index_by_name):
            for index in indices[1:]:
                variables.pop(index, None)
            variables[indices[0]] = Variable(name, categories, feature_indices=indices)
    return list(variables.values())
