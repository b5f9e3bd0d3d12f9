"""Time each kind of study at three centres: command line, Python API, Ray and deployment."""

import json
import sys

from experiments.benchmarks import large_inputs
from experiments.benchmarks.table import print_measurement, print_row
from tests.consortium import Consortium, format_set_options

ROW_COUNTS = (900, 60_000)
FEDAVG_SETTINGS = {"training.method": "fedavg", "evaluation.baselines": []}
SKEW_SETTINGS = {
    "federation.clients": 10,
    "federation.dropout": 0.3,
    "federation.feature_skew": 0.5,
    "federation.partition": "dirichlet",
}
DEPLOYABLE_STUDIES = {
    "The exact fit": FEDAVG_SETTINGS | {"training.method": "exact"},
    "FedAvg": FEDAVG_SETTINGS,
    "SCAFFOLD": FEDAVG_SETTINGS | {"training.method": "scaffold"},
    "FedAvg with `personalised`": FEDAVG_SETTINGS | {"evaluation.baselines": ["personalised"]},
    "Private, at ε = 2": {"privacy.epsilon": 2, "evaluation.baselines": []},
    "`describe`": {"analysis.kind": "describe"},
    "`associate`": {"analysis.kind": "associate"},
}
SIMULATION_ONLY_STUDIES = {
    "FedAvg with metrics by round": FEDAVG_SETTINGS | {"evaluation.by_round": True},
    "FedAvg with dropout and both skews, C = 10": FEDAVG_SETTINGS | SKEW_SETTINGS,
}
DATAFRAME_SCRIPT = """
import json, sys, fedasd, pandas
paths, settings = map(json.loads, sys.argv[1:3])
frames = {name: pandas.read_csv(path) for name, path in paths.items()}
fedasd.run("behavioral", frames, settings=settings, out=sys.argv[3], report=False)
"""


def benchmark_interfaces(harness):
    datasets = [
        harness.split_table(large_inputs.write_questionnaire(harness, row_count))
        for row_count in ROW_COUNTS
    ]
    run_directories = []
    print_row("Study, small / large", "Command line", "Python", "Ray", "Deployed")
    for title, settings in (DEPLOYABLE_STUDIES | SIMULATION_ONLY_STUDIES).items():
        embedded_runs = [_measure_cli(harness, paths, settings) for paths in datasets]
        deployed_datasets = datasets if title in DEPLOYABLE_STUDIES else []
        columns = [
            [run.seconds for run in embedded_runs],
            [_measure_python_api(harness, paths, settings).seconds for paths in datasets],
            [_measure_cli(harness, paths, settings, "--engine=ray").seconds for paths in datasets],
            [_measure_deployed_seconds(harness, paths, settings) for paths in deployed_datasets],
        ]
        print_row(title, *(" / ".join(f"{seconds:.1f}" for seconds in pair) for pair in columns))
        if "training.method" in settings:
            run_directories.append(embedded_runs[0].results["output_directory"])
    measurement = harness.measure_cli("compare", *run_directories)
    print_measurement(f"`compare` of {len(run_directories)} runs", measurement)


def _measure_cli(harness, centre_paths, settings, *options):
    arguments = [f"--data={name}={path}" for name, path in centre_paths.items()]
    return harness.measure_study("behavioral", *arguments, *format_set_options(settings), *options)


def _measure_python_api(harness, centre_paths, settings):
    arguments = json.dumps(centre_paths, default=str), json.dumps(settings), harness.allocate_path()
    return harness.measure_command([sys.executable, "-c", DATAFRAME_SCRIPT, *arguments])


def _measure_deployed_seconds(harness, centre_paths, settings):
    """Time a study at newly created centres, whose privacy budgets are unspent."""
    with Consortium(harness.allocate_path(), centre_paths, includes_startup=True) as consortium:
        return harness.measure_deployed_seconds(
            consortium, centre_paths, settings, allow_partial_sums=True
        )
