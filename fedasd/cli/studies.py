"""The commands that simulate studies and use their results."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from fedasd.cli.terminal import print_diagnostics, print_line, print_table
from fedasd.errors import FedasdError

app = typer.Typer(rich_markup_mode=None)

StudyArgument = Annotated[
    str,
    typer.Argument(
        metavar="STUDY",
        help="A TOML file, a built-in study such as abide, or a model file to validate.",
    ),
]
DataOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATH", help="A file or directory. For several centres repeat it, as NAME=PATH."
    ),
]
OverridesOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")
]
OutputDirectoryOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The run directory. By default a new one under runs/."),
]
PluginsOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="A Python file with a model, reader, strategy or analysis."
    ),
]
ModelArgument = Annotated[Path, typer.Argument(help="A run directory, or a model file.")]
PointOption = Annotated[
    int, typer.Option(help="The model's sweep point, as numbered in results.csv.")
]
NoReportOption = Annotated[
    bool, typer.Option("--no-report", help="Skip the figures and report.html.")
]


def _set_landmarks_path(path: Path | None) -> None:
    if path:
        os.environ["FEDASD_LANDMARKS"] = str(path.resolve())


LandmarksOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", callback=_set_landmarks_path, help="dlib's 68-point landmark model."
    ),
]


@app.command("demo")
def run_demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")] = Path(
        "runs/demo"
    ),
) -> None:
    """Run every built-in study on generated data, with no network."""
    from fedasd.cli.summaries import print_run_summary
    from fedasd.data import generated
    from fedasd.runs import api

    generated.write_datasets(out / "generated")
    for name, relative_path in generated.DATA_PATHS.items():
        settings = generated.DEMO_OVERRIDES.get(name, {})
        print_run_summary(
            api.run(name, out / "generated" / relative_path, settings=settings, out=out / name)
        )
        print()


@app.command("run")
def run_study(
    study: StudyArgument,
    data: DataOption = None,
    clients: Annotated[
        str | None,
        typer.Option(metavar="3,10,50|sites", help="Client counts, or the data's sites."),
    ] = None,
    engine: Annotated[
        str, typer.Option(metavar="embedded|ray", help="The engine that runs the clients.")
    ] = "embedded",
    overrides: OverridesOption = None,
    plugins: PluginsOption = None,
    out: OutputDirectoryOption = None,
    no_report: NoReportOption = False,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The maximum number of parallel sweep points. By default, one per core.",
        ),
    ] = None,
    landmarks: LandmarksOption = None,
) -> None:
    """Simulate a federated study and write its run directory."""
    from fedasd.cli.summaries import print_run_summary
    from fedasd.runs import api
    from fedasd.study import files

    settings = files.parse_overrides(overrides or [])
    try:
        run = api.run(
            study,
            data,
            clients=clients,
            engine=engine,
            settings=settings,
            plugins=plugins,
            out=out,
            report=not no_report,
            workers=workers,
        )
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    print_run_summary(run)


@app.command("predict")
def write_predictions(
    run: ModelArgument,
    data: Annotated[str, typer.Argument(help="A table, or a directory of photos or scans.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV to write.")],
    point: PointOption = 1,
    report: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="With labels: a run directory for an external validation's report."
        ),
    ] = None,
    plugins: PluginsOption = None,
    landmarks: LandmarksOption = None,
) -> None:
    """Apply a trained model to new data. With labels, also report its metrics."""
    from fedasd.cli.summaries import print_prediction_summary, print_run_summary
    from fedasd.runs import tables
    from fedasd.runs.api import load_model

    model = load_model(run, point, plugins)
    if report:
        model.saved_model.require_predictor()
    predictions = model.compute_predictions(data)
    _require_replaceable_file(out, list(predictions.columns))
    out.parent.mkdir(parents=True, exist_ok=True)
    tables.write_csv(out, predictions.iter_rows(), private=True)  # it holds personal data
    print_prediction_summary(predictions, model.saved_model.training_warnings, out, bool(report))
    if report:
        print()
        print_run_summary(model.validate(data, report))


def _require_replaceable_file(path: Path, column_names: list[str]) -> None:
    """Raise unless `path` is absent or empty, or holds a predictor's output or `column_names`."""
    if not path.exists():
        return
    if not path.is_file():
        raise FedasdError(f"{path}: not a regular file. Pass the name of a CSV file as --out.")
    with path.open(encoding="utf-8", errors="replace") as file:
        header = file.readline()
    has_same_columns = header.replace('"', "").strip() == ",".join(["id", *column_names, "reason"])
    is_prediction = re.fullmatch("id,(.?probability.*,)?prediction,reason", header.strip())
    if header and not (has_same_columns or is_prediction):
        raise FedasdError(f"{path}: does not hold earlier predictions. Pass a different --out.")


@app.command("harmonize")
def write_harmonized_model(
    run: ModelArgument,
    reference: Annotated[
        str,
        typer.Argument(help="A sample of the new site's people, as PATH or SITE=PATH."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .safetensors file to write.")],
    point: PointOption = 1,
    plugins: PluginsOption = None,
) -> None:
    """Fit a ComBat or normative model to a new site, once, so that it can predict there."""
    from fedasd.runs.api import load_model

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        model = load_model(run, point, plugins).harmonize(reference, out)
    print_diagnostics([str(warning.message) for warning in caught_warnings], ())
    print_line(f"Wrote {out}, for the sites {', '.join(model.saved_model.site_effects)}.")


@app.command("check")
def check_data(
    study: StudyArgument,
    data: DataOption = None,
    overrides: OverridesOption = None,
    plugins: PluginsOption = None,
    landmarks: LandmarksOption = None,
) -> None:
    """Show which rows and columns would be used or excluded, without training."""
    from fedasd.cli.check import print_check_summary
    from fedasd.plugins import Plugins
    from fedasd.runs.inputs import load_inputs
    from fedasd.study import files

    settings = files.parse_overrides(overrides or [])
    inputs = load_inputs(study, data, settings=settings, plugins=Plugins.load_sources(plugins))
    print_check_summary(inputs)


@app.command("init")
def create_study_file(
    study: Annotated[
        str, typer.Argument(help="The study file to write, or a built-in study to start from.")
    ],
    data: DataOption = None,
    overrides: OverridesOption = None,
    plugins: PluginsOption = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default STUDY.toml.")] = None,
) -> None:
    """Draft a commented study file from the data."""
    from fedasd.plugins import Plugins
    from fedasd.runs import drafting
    from fedasd.storage import write_atomically
    from fedasd.study import files

    path = out or Path(study).with_suffix(".toml")
    if path.exists():
        raise FedasdError(f"{path}: already exists. Pass a different --out.")
    settings = files.parse_overrides(overrides or [])
    text = drafting.draft_study_file(study, data, settings, Plugins.load_sources(plugins))
    write_atomically(path, text.encode(), private=False)
    print_line(f"Wrote {path}. Review it, then pass it to `fedasd check`.")


@app.command("report")
def write_report(
    run: Annotated[Path, typer.Argument(help="A run directory.")], plugins: PluginsOption = None
) -> None:
    """Regenerate a run's figures and report from its run directory."""
    from fedasd.plugins import Plugins
    from fedasd.runs.api import Run

    print_line(f"Wrote {Run(run, plugins=Plugins.load_sources(plugins)).write_report()}")


@app.command("compare")
def compare_runs(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run directories.")],
    arms: Annotated[
        list[str] | None,
        typer.Option("--arm", metavar="NAME", help="Only this arm, such as federated. Repeatable."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="For the table and figure. By default, under runs/."),
    ] = None,
) -> None:
    """Compare the results of several runs in one table and one figure."""
    from fedasd.runs import comparison

    result = comparison.load_comparison(runs, arms or ())
    output_directory, table = out or comparison.get_default_directory(result), result.build_table()
    comparison.write_comparison(result, output_directory)
    print_table([table.header, *table.rows])
    print_line(result.build_figure().caption)
    print_diagnostics(result.warnings, ())
    print_line(f"Wrote {output_directory.resolve()}")


@app.command("fetch")
def download_data(
    dataset: Annotated[str, typer.Argument(metavar="screening|abide|landmarks")],
    atlas: Annotated[
        str | None, typer.Option(help="For abide: aal (the default), cc200, ho and others.")
    ] = None,
) -> None:
    """Download public data, or dlib's landmark model. No other command uses the internet."""
    from fedasd.data.fetch import fetch_dataset

    for line in fetch_dataset(dataset, atlas):
        print_line(line)


@app.command(
    "offline", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}
)
def run_offline(command: list[str]) -> None:
    """Run a command, such as `flwr run .` or `ray start`, with their telemetry disabled."""
    from fedasd.federation.offline import build_ray_environment

    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    os.execvpe(command[0], command, os.environ | build_ray_environment() | {"PATH": search_path})
