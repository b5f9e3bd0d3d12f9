"""The benchmarks that need a GPU. `make bench` runs them only if JOBS names them."""

from dataclasses import replace

from experiments.benchmarks.table import print_comparison, print_row
from experiments.benchmarks.tasks import SMILES_PATH, SMILES_SETTINGS, Task

PFL_CONFIGURATIONS = ((), ("fused",), ("fused", "compiled"))
CUDA_KFOLD_SETTINGS = {"model.device": "cuda", "evaluation.scheme": "kfold"}


def format_pfl_name(options):
    return ", ".join(["pfl", *options])


def measure_fastest_pfl(harness, task, configurations=PFL_CONFIGURATIONS, **environment):
    """Return the options and the measurement of the configuration with the shortest round."""
    measurements = {
        options: harness.measure_peer("with_pfl", *options, task=task, **environment)
        for options in configurations
    }
    return min(measurements.items(), key=lambda item: item[1].results["round"])


def benchmark_rounds(harness):
    """Compare the time of a round, per model, with pfl's on the same GPU."""
    smiles_path, abide_path = harness.data_directory / SMILES_PATH, harness.data_directory / "abide"
    tasks = {
        "Face CNN, C = 50": Task("facial", smiles_path, 50, SMILES_SETTINGS | CUDA_KFOLD_SETTINGS),
        "Attention, 17 sites": Task("abide-attention", abide_path, "sites", CUDA_KFOLD_SETTINGS),
    }
    for title, task in tasks.items():
        options, peer = measure_fastest_pfl(harness, task, BENCH_DEVICE="cuda")
        for description, fold_count in (("one model", 1), ("per model, all folds together", 0)):
            measurement = harness.measure_probe("rounds", task.to_json(), "embedded", fold_count)
            # The measured memory is the host's, so it is omitted.
            print_comparison(
                f"{title}, a round, {description}",
                replace(measurement, gigabytes=0),
                format_pfl_name(options),
                replace(peer, gigabytes=0),
                per_round=True,
            )


def benchmark_studies(harness):
    """Compare the time of each default network study on the GPU and on the CPU."""
    studies = {"facial": (SMILES_PATH, SMILES_SETTINGS), "abide-attention": ("abide", {})}
    for name, (relative_path, settings) in studies.items():
        data_path = harness.data_directory / relative_path
        gpu_results = harness.time_study(name, data_path, settings | {"model.device": "cuda"})
        cpu_results = harness.time_study(name, data_path, settings | {"model.device": "cpu"})
        print_row(
            f"The default `{name}` study",
            f"{gpu_results['seconds']:.3g} s",
            f"`cpu`: {cpu_results['seconds']:.3g} s",
            f"{gpu_results['accuracy']:.3f} / {cpu_results['accuracy']:.3f}",
            f"{cpu_results['seconds'] / gpu_results['seconds']:.1f}x",
        )
