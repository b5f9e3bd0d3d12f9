"""The output of `fedasd check`."""

from collections.abc import Iterable

import numpy as np

from fedasd.analyses.analysis import build_query_plan
from fedasd.cli.summaries import format_label_suffix
from fedasd.cli.terminal import print_diagnostics, print_line, print_recognised
from fedasd.cohort import Cohort, count_distinct, format_class_counts
from fedasd.data.dataset import Dataset
from fedasd.data.diagnostics import Diagnostics, ExclusionReason, format_list
from fedasd.data.folds import count_folds
from fedasd.federation.parameters import QueryScope
from fedasd.runs.inputs import Inputs
from fedasd.statistics.absent_features import describe_pooled_absences
from fedasd.statistics.census import Census
from fedasd.statistics.rare_features import compute_pooled_feature_mask, describe_rare_features
from fedasd.statistics.site_consistency import require_consistent_sites

MAX_LISTED_NAME_COUNT = 200


def print_check_summary(inputs: Inputs) -> None:
    """Print the rows, sites and features that the sweep's first point would use or exclude."""
    study = inputs.sweep.points[0]
    full_dataset = inputs.get_dataset(study)
    usable_dataset = full_dataset.drop_excluded_rows()
    cohort, diagnostics = usable_dataset.cohort, usable_dataset.diagnostics
    census = Census.from_cohort(study, cohort, diagnostics)
    print_line(f"Rows: {len(full_dataset.cohort):,} read, {len(cohort):,} used")
    print_line(f"Classes{format_label_suffix(study.data.label)}: {format_class_counts(cohort)}")
    print_recognised(diagnostics.interpretations)
    row_counts = np.bincount(cohort.sites, minlength=len(cohort.site_names))
    sites = [f"{name} ({count})" for name, count in zip(cohort.site_names, row_counts, strict=True)]
    print_line(f"Sites: {_format_names(sites)}")
    print_line(f"People or groups kept apart in folds: {count_distinct(cohort.groups):,}")
    _print_features(cohort)
    if diagnostics.unused_columns:
        print_line(f"Columns not used as inputs: {_format_names(diagnostics.unused_columns)}")
    _print_excluded_rows(full_dataset)
    notes = describe_pooled_absences(study, cohort)
    if not study.is_descriptive:
        notes += describe_rare_features(compute_pooled_feature_mask(cohort), cohort.layout)
    model_diagnostics = Diagnostics(tuple(notes), census.detect_scoring_rule())
    diagnostics = diagnostics + census.exact_totals.build_diagnostics() + model_diagnostics
    print_diagnostics(diagnostics.warnings, diagnostics.notes)
    census.require_label_variation(inputs.sources[0].origin)
    require_consistent_sites(study, cohort)
    # Planning rejects the settings that an analysis can check only against the resolved columns.
    fold_count = count_folds(study, len(cohort.site_names))
    build_query_plan(QueryScope(study, cohort.layout, cohort.site_names, fold_count))


def _print_features(cohort: Cohort) -> None:
    layout = cohort.layout
    if (imaging := layout.imaging_layout).form != "table":
        origin = f"{imaging.side} regions" if imaging.form == "connectivity" else "grey pixels"
        print_line(f"Features: {imaging.width:,}, from {origin}")
    if not (width := layout.table_width):
        return
    names = layout.feature_names[:width]
    print_line(f"Features: {_format_names(names)}")
    missing_counts = np.isnan(cohort.features[:, :width]).sum(axis=0)
    entries = [
        f"{name} ({count})" for name, count in zip(names, missing_counts, strict=True) if count
    ]
    print_line(f"Missing values: {_format_names(entries)}")


def _print_excluded_rows(dataset: Dataset) -> None:
    class_indices, class_names = dataset.cohort.count_groups, dataset.cohort.count_group_names
    for reason in np.unique(dataset.exclusion_reasons[~dataset.usable_mask]):
        for class_index, class_name in enumerate(class_names):
            row_mask = (dataset.exclusion_reasons == reason) & (class_indices == class_index)
            if row_ids := dataset.cohort.ids[row_mask].tolist():
                print_line(
                    f"Left out ({ExclusionReason(reason)}), {len(row_ids):,} {class_name}: "
                    f"{_format_names(row_ids)}"
                )


def _format_names(names: Iterable) -> str:
    return format_list(names, MAX_LISTED_NAME_COUNT) or "none"
