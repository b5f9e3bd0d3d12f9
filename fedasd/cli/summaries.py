"""The terminal summaries of `fedasd run` and `fedasd predict`."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from fedasd.analyses import document, guarantee
from fedasd.analyses.analysis import load_point_analysis
from fedasd.analyses.document import Bullets, Text, TextTable
from fedasd.cli.terminal import print_diagnostics, print_line, print_recognised, print_table

if TYPE_CHECKING:
    from fedasd.runs.api import Run
    from fedasd.runs.predictions import ModelOutput


def print_run_summary(run: "Run") -> None:
    """Print the analysis's summary, the excluded rows, and the run's warnings and notes."""
    points = run.record["points"]
    first_point = points[0]
    label = first_point["study"]["data"]["label"]
    label_suffix = f" (label {label!r})" if label else ""
    print_line(f"{run.record['name']}: {document.format_sample_size(first_point)}{label_suffix}")
    print_recognised(first_point["recognised"])
    analysis = load_point_analysis(first_point, run.plugins)
    build_summary = analysis.summary if analysis else document.build_table_elements
    for element in build_summary(points):
        if isinstance(element, TextTable):
            print_table([element.header, *element.rows])
        elif isinstance(element, Text):
            print_line(element.text)
        elif isinstance(element, Bullets):
            for item in element.items:
                print_line(f"- {item}")
    if privacy_summary := guarantee.format_privacy_summary(points):
        print_line(privacy_summary)
    exclusion_notes = [
        f"Left out ({row['reason']}): {_format_exclusion_counts(row, first_point)}."
        for row in first_point["left_out"]
    ]
    if exclusion_notes and first_point["simulated"]:
        exclusion_notes.append("`fedasd check` lists the ids of the rows that were left out.")
    warnings = document.collect_messages(points, "cautions")
    print_diagnostics(warnings, exclusion_notes + document.list_notes(points))
    print_line(f"Wrote {run.folder.resolve()}")


def print_prediction_summary(
    predictions: "ModelOutput", model_warnings: Iterable[str], output_path: Path, has_report: bool
) -> None:
    """Print the output path, the metrics if the data has labels, and the warnings and notes."""
    dataset, diagnostics = predictions.dataset, predictions.dataset.diagnostics
    print_line(f"Wrote {len(dataset.cohort):,} rows to {output_path}")
    print_recognised(diagnostics.interpretations)
    if evaluation := predictions.compute_metrics():
        row_count, metrics = evaluation
        print_line(
            f"Against the labels of {row_count:,} rows (valid only if they were not training data):"
        )
        print_table(
            [
                (name.replace("_", " "), document.format_interval(estimate))
                for name, estimate in metrics.items()
            ]
        )
        if not has_report:
            print_line("For a report with within-site metrics, add --report DIR.")
    exclusion_notes = [
        f"No prediction for {len(row_ids)} ({reason})."
        for reason, row_ids in dataset.get_excluded_ids().items()
    ]
    print_diagnostics(
        [*model_warnings, *diagnostics.warnings], [*exclusion_notes, *diagnostics.notes]
    )
    print_line(document.DISCLAIMER)


def format_label_suffix(column_name: str | None) -> str:
    """Return ` of 'NAME'` for the label column, or an empty string if there is none."""
    return f" of {column_name!r}" if column_name else ""


def _format_exclusion_counts(row: document.Row, point: document.Point) -> str:
    if document.get_point_family(point).has_positive_class:
        labelled_counts = f"{row['autistic']} positive, {row['not autistic']} negative"
    else:
        labelled_counts = f"{row['not autistic']} labelled"
    return f"{labelled_counts}, {row['unlabelled']} unlabelled"
