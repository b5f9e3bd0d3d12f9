"""Compare fedasd with its peers: `make bench DATA=DIR [JOBS="logistic abide"]`.

The output is a Markdown table. Its quality column is the accuracy on the same held-out rows,
unless the row's title names another metric.
"""

import os
import sys
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.benchmarks import gpu, large_inputs
from experiments.benchmarks.harness import BenchmarkHarness, Measurement, measure_alternately
from experiments.benchmarks.interfaces import benchmark_interfaces
from experiments.benchmarks.mixed_models import benchmark_mixed_models
from experiments.benchmarks.table import (
    COLUMN_COUNT,
    format_cost,
    print_comparison,
    print_measurement,
    print_row,
)
from experiments.benchmarks.tasks import SMILES_PATH, SMILES_SETTINGS, Task
from fedasd.data.faces.face_cache import LANDMARK_MODEL_FILE_NAME
from tests.consortium import Consortium, format_set_options

# Relative to the data directory.
ADULT_PATH = "screening/Autism-Adult-Data.arff"
COMPETITION_PATH = "screening/competition-train.csv"

ENGINES = ("embedded", "ray")
FEDAVG_SETTINGS = {"training.method": "fedavg"}
SINGLE_MODEL_SETTINGS = FEDAVG_SETTINGS | {"training.penalty": 0}


def benchmark_logistic(harness):
    sweep_task = Task("behavioral", harness.data_directory / ADULT_PATH, "3,10,50", FEDAVG_SETTINGS)
    flower_runs = []
    for client_count in (3, 10, 50):
        task = replace(sweep_task, clients=client_count)
        title = f"Logistic FedAvg, 20 rounds, C = {client_count}"
        measurement = harness.measure_study(*task.to_arguments(), repeats=5)
        flower_runs.append(harness.measure_peer("stock_flower", task=task))
        print_comparison(title, measurement, "Flower", flower_runs[-1])
        pfl = harness.measure_peer("with_pfl", task=task, repeats=3)
        print_comparison(title, measurement, "pfl", pfl)
    sweep = harness.measure_study(*sweep_task.to_arguments(), "--engine", "ray", repeats=3)
    flower_total = Measurement(
        sum(run.seconds for run in flower_runs), flower_runs[-1].gigabytes, flower_runs[0].results
    )
    print_comparison("That sweep on `ray`", sweep, "three Flower runs", flower_total)


def compare_rounds(harness, title, task, peer_arguments, repeats=3):
    """Compare one round of `task` on each engine with each peer.

    `peer_arguments` maps a peer's name to the arguments of `measure_peer`.
    """
    measurements = measure_alternately(
        *(partial(harness.measure_probe, "rounds", task.to_json(), engine) for engine in ENGINES),
        *(partial(harness.measure_peer, *item, task=task) for item in peer_arguments.values()),
        repeats=repeats,
    )
    for engine, measurement in zip(ENGINES, measurements, strict=False):
        for peer_name, peer in zip(peer_arguments, measurements[len(ENGINES) :], strict=True):
            print_comparison(f"{title}, `{engine}`", measurement, peer_name, peer, per_round=True)


def benchmark_thousand_clients(harness):
    path = harness.data_directory / "screening/as-saved/Autism_Screening_Data_Combined.csv"
    task = Task("behavioral", path, 1000, SINGLE_MODEL_SETTINGS | {"training.rounds": 4})
    peers = {"Flower": ["stock_flower"], "pfl": ["with_pfl"]}
    compare_rounds(harness, "A round at C = 1,000", task, peers, repeats=1)


def benchmark_sweeps(harness):
    arguments = ["behavioral", "--data", harness.data_directory / COMPETITION_PATH]
    cases = {
        "A 60-point sweep: the default study, 10 seeds": ["--set", f"sweep.seed={[*range(10)]}"],
        "The default study at 700 clients": ["--clients", "700"],
    }
    for title, options in cases.items():
        measure = partial(harness.measure_study, *arguments, *options)
        baseline, *measurements = measure_alternately(
            partial(measure, **harness.baseline_environment),
            *(partial(measure, "--engine", engine) for engine in ENGINES),
            repeats=3,
        )
        for engine, measurement in zip(ENGINES, measurements, strict=True):
            print_comparison(f"{title}, `{engine}`", measurement, "0.2.0", baseline)
    code = "from fedasd.engines.ray import start_ray_engine\nwith start_ray_engine(): pass"
    startup = harness.measure_command([sys.executable, "-c", code], repeats=3)
    print_measurement("Starting and stopping Ray", startup)


def benchmark_wide_table(harness):
    path = large_inputs.write_wide_arrays(harness, 500, 5000)
    job_counts = {"scikit-learn": 1, "scikit-learn, `n_jobs=-1`": -1}
    measurement, with_baselines, *peers = measure_alternately(
        lambda: harness.measure_probe("arrays", path),
        lambda: harness.measure_probe("arrays", path, "pooled", "local"),
        *(partial(harness.measure_peer, "with_sklearn", path, n) for n in job_counts.values()),
        repeats=3,
    )
    title = "500 rows by 5,000 columns from arrays, C = 3, without baselines"
    for peer_name, peer in zip(job_counts, peers, strict=True):
        print_comparison(title, measurement, peer_name, peer)
    print_measurement("The same with `pooled` and `local`", with_baselines)


def benchmark_facial_study(harness):
    arguments = ["facial", "--data", harness.data_directory / SMILES_PATH]
    arguments += format_set_options(SMILES_SETTINGS)
    for environment in ({}, harness.baseline_environment):  # populate both face caches
        harness.measure_cli("check", *arguments, **environment)
    arguments += ["--set", "training.rounds=10"]
    measurement = harness.measure_study(*arguments)
    baseline = harness.measure_study(*arguments, **harness.baseline_environment)
    title = "The `facial` study with its baselines, 10 rounds, warm"
    print_comparison(title, measurement, "0.2.0", baseline)


def benchmark_private_cnn(harness):
    settings = SMILES_SETTINGS | {"privacy.epsilon": 8}
    task = Task("facial", harness.data_directory / SMILES_PATH, 3, settings)
    measurement = harness.measure_probe("private_steps", task.to_json())
    opacus = harness.measure_peer("with_opacus", task=task)
    title = "Private face CNN, C = 3, a step"
    print_comparison(title, measurement, "Opacus, pooled", opacus, per_round=True)


def benchmark_cnn(harness):
    task = Task("facial", harness.data_directory / SMILES_PATH, 50, SMILES_SETTINGS)
    peers = {"Flower": ["stock_flower"], "pfl, one process": ["with_pfl"]}
    configurations = ("fused",), ("distributed",), ("fused", "distributed")
    options, _ = gpu.measure_fastest_pfl(harness, task, configurations)
    peers[gpu.format_pfl_name(options)] = ["with_pfl", *options]
    compare_rounds(harness, "Face CNN (stand-in label), C = 50, a round", task, peers)
    single_core = harness.measure_peer("plain_torch", task=task, OMP_NUM_THREADS=1)
    lower_bound = single_core.results["round"] / 2
    print_row("Its floor on two cores", "", f"half a pooled epoch on one core: {lower_bound:.3g} s")


def benchmark_core_scaling(harness):
    settings = SMILES_SETTINGS | {"evaluation.scheme": "kfold", "training.rounds": 20}
    task = Task("facial", harness.data_directory / SMILES_PATH, 50, settings)
    arguments = [*task.to_arguments(), "--engine", "ray"]
    two_cores = harness.measure_study(*arguments, launcher=("taskset", "-c", "0,1"))
    one_core = harness.measure_study(*arguments, launcher=("taskset", "-c", "0"))
    title = "The face study at C = 50, 5 folds of 20 rounds, on `ray` with two cores"
    print_comparison(title, two_cores, "one core", one_core)


def benchmark_attention(harness):
    task = Task("abide-attention", harness.data_directory / "abide", "sites")
    peers = {"a pooled PyTorch epoch": ["plain_torch"]}
    compare_rounds(harness, "Attention, 17 sites, a round", task, peers)
    kfold_task = replace(task, settings={"evaluation.scheme": "kfold"})
    seconds = harness.measure_probe("masking", kfold_task.to_json()).results
    print_row(
        "One centre's masked reply, attention",
        f"{seconds['masked']:.3g} s",
        f"unmasked: {seconds['unmasked']:.3g} s",
        "",
        f"{seconds['masked'] / seconds['unmasked']:.2f} times as long",
    )


def benchmark_abide(harness):
    directory = harness.data_directory / "abide"
    arguments = ["abide", "--data", directory]
    measure_fit = partial(harness.measure_study, *arguments, "--set", "evaluation.baselines=[]")
    measure_all = partial(harness.measure_study, *arguments, report=True)
    for environment in ({}, harness.baseline_environment):  # populate both caches
        harness.measure_cli("check", *arguments, **environment)
    nilearn, cold, warm = measure_alternately(
        lambda: harness.measure_peer("with_nilearn", directory),
        lambda: measure_fit(FEDASD_CACHE=harness.allocate_path()),
        measure_fit,
        repeats=3,
    )
    print_comparison("ABIDE from raw files, 10-fold, cold cache", cold, "nilearn", nilearn)
    print_comparison("The same, warm cache", warm, "nilearn", nilearn)
    baseline, measurement = measure_alternately(
        lambda: measure_all(**harness.baseline_environment), measure_all, repeats=3
    )
    title = "`run abide` with its baselines and report, warm"
    print_comparison(title, measurement, "0.2.0", baseline)


def benchmark_differences(harness):
    directory = harness.data_directory / "abide"
    arguments = ["abide-differences", "--data", directory]
    nilearn, measurement = measure_alternately(
        lambda: harness.measure_peer(
            "nilearn_differences", directory, harness.allocate_path(), OMP_NUM_THREADS=1
        ),
        lambda: harness.measure_study(*arguments, FEDASD_CACHE=harness.allocate_path()),
        repeats=3,
    )
    title = "ABIDE from raw files to `associations.csv`, cold (quality: connections found)"
    print_comparison(title, measurement, "nilearn", nilearn, quality_key="discovery_count")


def benchmark_photos(harness):
    directory = harness.data_directory / SMILES_PATH
    measurement = harness.measure_probe("faces", directory, FEDASD_CACHE=harness.allocate_path())
    dlib = harness.measure_peer("plain_dlib", directory)
    title = "Landmarks of 2,940 photos (quality: faces found)"
    print_comparison(title, measurement, "a dlib loop", dlib, quality_key="face_count")
    measurement = harness.measure_probe("large_photos", large_inputs.write_large_photos(harness))
    print_measurement("A 12-megapixel photo, slowest of five", measurement, per_round=True)


def benchmark_memory(harness):
    settings = FEDAVG_SETTINGS | {"model.kind": "mlp", "model.scale": 1.11, "training.rounds": 2}
    task = Task("behavioral", harness.data_directory / ADULT_PATH, 10, settings)
    measurement = harness.measure_probe("rounds", task.to_json(), "embedded")
    flower = harness.measure_peer("stock_flower", task=task)
    print_row(
        "100 MB model, 2 rounds, C = 10, one model",
        format_cost(measurement),
        f"Flower: {format_cost(flower)}",
        "",  # after four steps, the accuracy is dominated by noise
        f"{flower.seconds / measurement.seconds:.1f}x",
    )
    for client_count in (10, 50):
        measurement = harness.measure_study(*replace(task, clients=client_count).to_arguments())
        print_measurement(f"That study with its refit, C = {client_count}", measurement)


def benchmark_deployment(harness):
    table_path = harness.data_directory / "screening/as-saved/autism_screening.csv"
    centre_paths = harness.split_table(table_path)
    short_settings = SINGLE_MODEL_SETTINGS | {"evaluation.scheme": "holdout", "training.rounds": 4}
    long_settings = short_settings | {"training.rounds": 54}
    with Consortium(harness.allocate_path(), centre_paths, includes_startup=True) as consortium:
        short_seconds, long_seconds, exact_seconds = (
            harness.measure_deployed_seconds(consortium, centre_paths, settings)
            for settings in (short_settings, long_settings, {"training.method": "exact"})
        )
    round_seconds = (long_seconds - short_seconds) / 50
    task = Task("behavioral", harness.data_directory / ADULT_PATH, 3, short_settings)
    peer_round_seconds = harness.measure_peer("stock_supernodes", task=task).results["round"]
    print_row(
        "A deployed, masked round at 3 centres",
        f"{round_seconds:.3g} s",
        f"stock SuperNodes: {peer_round_seconds:.3g} s",
        "",
        f"{peer_round_seconds / round_seconds:.1f}x",
    )
    print_measurement("The deployed `exact` adult study", Measurement(exact_seconds, 0))


def benchmark_commands(harness):
    def print_command(title, *arguments, **options):
        print_measurement(title, harness.measure_cli(*arguments, **options))

    path = harness.data_directory / COMPETITION_PATH
    default_run = harness.measure_study("behavioral", "--data", path, report=True)
    run_directory = default_run.results["output_directory"]
    predict_arguments = ["predict", run_directory, large_inputs.write_questionnaire(harness, 1000)]
    predict_arguments += ["--out", harness.allocate_path()]
    print_command("`fedasd --help`", "--help", repeats=5)
    print_command("`predict` on 1,000 rows", *predict_arguments, repeats=5)
    print_command("`demo`", "demo", "--out", harness.allocate_path())
    print_measurement("`run behavioral` on 800 rows, all defaults", default_run)
    code = (
        f"import fedasd, pandas; fedasd.run('behavioral', pandas.read_csv({str(path)!r})).results"
    )
    python_run = harness.measure_command([sys.executable, "-c", code])
    print_measurement("The same from Python, on a DataFrame", python_run)
    print_command("`check` on it", "check", "behavioral", "--data", path)
    print_command("`init` on it", "init", "mine", "--data", path)
    print_command("`report` on it", "report", run_directory)


def benchmark_input_size(harness):
    exact_arguments = ["behavioral", "--set", "training.method=exact"]
    facial_arguments = ["facial", "--set", "data.positive=smiling", "--set", "training.rounds=3"]
    cases = [
        ("questionnaire rows", 1_000_000, large_inputs.write_questionnaire, exact_arguments),
        ("scans", 9_000, large_inputs.write_scans, ["abide"]),
        ("photos", 30_000, large_inputs.write_photos, facial_arguments),
    ]
    for unit, full_size, write_input, arguments in cases:
        arguments += ["--clients", "10", "--set", "evaluation.baselines=[]", "--data"]
        small_run, full_run = (
            harness.measure_study(
                *arguments, write_input(harness, size), FEDASD_CACHE=harness.allocate_path()
            )
            for size in (full_size // 10, full_size)
        )
        print_row(
            f"{full_size:,} {unit}, cold",
            format_cost(full_run),
            f"a tenth: {format_cost(small_run)}",
            "",
            f"{full_run.seconds / small_run.seconds:.1f} times as long",
        )


CPU_JOBS = {
    "logistic": benchmark_logistic,
    "thousand": benchmark_thousand_clients,
    "sweeps": benchmark_sweeps,
    "wide": benchmark_wide_table,
    "cnn": benchmark_cnn,
    "core_scaling": benchmark_core_scaling,
    "facial": benchmark_facial_study,
    "private_cnn": benchmark_private_cnn,
    "attention": benchmark_attention,
    "abide": benchmark_abide,
    "differences": benchmark_differences,
    "mixed": benchmark_mixed_models,
    "photos": benchmark_photos,
    "memory": benchmark_memory,
    "deployment": benchmark_deployment,
    "commands": benchmark_commands,
    "interfaces": benchmark_interfaces,
    "scale": benchmark_input_size,
}
JOBS = CPU_JOBS | {"gpu_rounds": gpu.benchmark_rounds, "gpu_studies": gpu.benchmark_studies}


def main():
    if len(sys.argv) < 2 or not Path(sys.argv[1], "screening").is_dir():
        sys.exit("Set DATA to a directory with the layout described in docs/results.md.")
    job_names = sys.argv[2:] or list(CPU_JOBS)
    if unknown_names := [name for name in job_names if name not in JOBS]:
        sys.exit(f"Unknown JOBS: {' '.join(unknown_names)}. Valid names: {' '.join(JOBS)}.")
    if "FEDASD_LANDMARKS" not in os.environ:
        model_directory = Path(find_spec("face_recognition_models").origin).parent / "models"
        os.environ["FEDASD_LANDMARKS"] = str(model_directory / LANDMARK_MODEL_FILE_NAME)
    print_row("Job", "fedasd", "Peer", "Quality", "Ratio")
    print_row(*["---"] * COLUMN_COUNT)
    with TemporaryDirectory() as temporary_directory:
        harness = BenchmarkHarness(Path(sys.argv[1]).resolve(), Path(temporary_directory))
        for name in job_names:
            JOBS[name](harness)


if __name__ == "__main__":
    main()
