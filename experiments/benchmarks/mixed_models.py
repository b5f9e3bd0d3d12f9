"""Compare the mixed models of `associate` with a statsmodels loop.

Run as a module with a directory, this times the fit of its thicknesses once they are in memory.
"""

import json
import sys
import time
from importlib import import_module

from experiments.benchmarks.harness import measure_alternately
from experiments.benchmarks.table import print_comparison, print_measurement
from fedasd.analyses.associate.table import select_discoveries
from fedasd.engines.embedded import EmbeddedEngine
from fedasd.models.resources import use_single_thread
from fedasd.runs import inputs
from fedasd.runs.point import run_study
from fedasd.runs.simulation import Simulation
from fedasd.storage import NullStore
from tests.consortium import format_set_options

THICKNESS_SETTINGS = {
    "analysis.kind": "associate",
    "analysis.formula": "label + age + sex + (1 | site)",
    "data.features": ["*_thickness", "!*Mean*"],
    "data.site": "SITE_ID",
}
CONNECTION_FORMULA = "label + age + sex + motion + (1 | site)"


def benchmark_mixed_models(harness):
    directory = harness.data_directory / "abide-anatomy"
    arguments = ["behavioral", "--data", directory, *format_set_options(THICKNESS_SETTINGS)]

    def measure_module(name):
        return harness.measure_command([sys.executable, "-m", name, directory], OMP_NUM_THREADS=1)

    peer, fit, command = measure_alternately(
        lambda: measure_module("experiments.benchmarks.peers.with_statsmodels"),
        lambda: measure_module(__name__),
        lambda: harness.measure_study(*arguments),
        repeats=7,
    )
    options = {"peer_name": "a statsmodels loop", "peer": peer, "quality_key": "discovery_count"}
    title = "Mixed models of 68 thicknesses at 17 sites, once read (quality: regions found)"
    print_comparison(title, fit, per_round=True, **options)
    print_comparison("The same from raw files, with the imports", command, **options)
    arguments = ["abide-differences", "--data", harness.data_directory / "abide"]
    arguments += format_set_options({"analysis.formula": CONNECTION_FORMULA})
    connections = harness.measure_study(*arguments, FEDASD_CACHE=harness.allocate_path())
    print_measurement("Mixed models of 6,670 connections from raw files, cold", connections)


def time_thickness_study(directory):
    """Time every query of the study, including the census and Table 1, and its tables."""
    study_inputs = inputs.load_inputs("behavioral", directory, "sites", THICKNESS_SETTINGS)
    study = study_inputs.sweep.points[0]
    connection = Simulation(study_inputs).simulator.connect_clients(study, {}, EmbeddedEngine())
    import_module("scipy.special")  # the peer's imports are not timed either
    start = time.perf_counter()
    point, _ = run_study(study, connection, NullStore())
    seconds, discoveries = (
        time.perf_counter() - start,
        select_discoveries(point["tables"]["associations"]),
    )
    return {"round": seconds, "discovery_count": len(discoveries)}


if __name__ == "__main__":
    with use_single_thread():
        print("RESULT", json.dumps(time_thickness_study(sys.argv[1])))
