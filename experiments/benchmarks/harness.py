"""Run commands in subprocesses, and measure their wall time and peak memory."""

import json
import os
import statistics
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from pathlib import Path

import psutil

from fedasd import Run
from fedasd.analyses.associate.table import select_discoveries
from fedasd.models.resources import get_core_count

ROOT = Path(__file__).parents[2]
BASELINE_COMMIT = "62be849"
PEER_PYTHON = ROOT / ".venv-peers/bin/python"
FEDASD_COMMAND = [sys.executable, "-m", "fedasd"]
MEMORY_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Measurement:
    seconds: float
    gigabytes: float  # peak resident memory, summed over the process and its children
    results: dict = field(default_factory=dict)  # from the process's last `RESULT {...}` line


def select_median(measurements):
    """Return the median measurement, with the median of any `round` time in its results."""
    median = sorted(measurements, key=lambda item: item.seconds)[len(measurements) // 2]
    if "round" in median.results:
        median.results["round"] = statistics.median(item.results["round"] for item in measurements)
    return median


def measure_alternately(*measure_functions, repeats):
    """Return each function's median. They take turns, so a machine's drift affects all equally."""
    turns = [[measure() for measure in measure_functions] for _ in range(repeats)]
    return [select_median(measurements) for measurements in zip(*turns, strict=True)]


class BenchmarkHarness:
    """Measure commands. A method's extra keywords are environment variables for its command."""

    def __init__(self, data_directory: Path, temporary_directory: Path):
        self.data_directory = data_directory
        self._temporary_directory = temporary_directory
        self._path_numbers = count()
        os.environ["FEDASD_CACHE"] = str(self.allocate_path())

    @cached_property
    def baseline_environment(self):
        """The variables that make `python -m fedasd` run version 0.2.0 with a separate cache."""
        directory = self.allocate_path()
        directory.mkdir()
        archive = subprocess.check_output(["git", "archive", BASELINE_COMMIT, "fedasd"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=archive, check=True)
        return {"PYTHONPATH": directory, "FEDASD_CACHE": self.allocate_path()}

    def allocate_path(self):
        """Return an unused path in the temporary directory."""
        return self._temporary_directory / str(next(self._path_numbers))

    def split_table(self, table_path):
        """Write every third row of a CSV file for each of three centres, and return the paths."""
        header, *lines = table_path.read_text().splitlines(keepends=True)
        centre_paths = {name: self.allocate_path().with_suffix(".csv") for name in "abc"}
        for index, path in enumerate(centre_paths.values()):
            path.write_text("".join([header, *lines[index::3]]))
        return centre_paths

    def measure_command(self, command, repeats=1, **environment):
        """Run `command` `repeats` times, and return the measurement with the median duration."""
        return select_median([self._measure_once(command, environment) for _ in range(repeats)])

    def measure_cli(self, *arguments, **options):
        return self.measure_command([*FEDASD_COMMAND, *arguments], **options)

    def measure_study(self, *arguments, repeats=1, report=False, launcher=(), **environment):
        """Measure `fedasd run`, with a new output directory for each repeat."""
        command = [*launcher, *FEDASD_COMMAND, "run", *arguments]
        command += [] if report else ["--no-report"]
        directories = [self.allocate_path() for _ in range(repeats)]
        measurement = select_median(
            [self._measure_once([*command, "--out", path], environment) for path in directories]
        )
        tables = Run(directories[-1]).record["points"][0]["tables"]
        measurement.results.update(
            tables.get("results", [{}])[0],
            output_directory=directories[-1],
            discovery_count=len(select_discoveries(tables.get("associations", []))),
        )
        return measurement

    def measure_deployed_seconds(self, consortium, centre_paths, settings, **centre_settings):
        """Return the duration of the coordinator's command, excluding the centres' approval."""
        consortium.accept_study("behavioral", centre_paths, settings, **centre_settings)
        start = time.perf_counter()
        exit_status, output = consortium.run_study("behavioral", self.allocate_path(), settings)
        assert not exit_status, output
        return time.perf_counter() - start

    def measure_probe(self, name, *arguments, **options):
        """Measure the function `probes.PROBES[name]` in a subprocess."""
        command = [sys.executable, "-m", "experiments.benchmarks.probes", name, *arguments]
        return self.measure_command(command, **options)

    def time_study(self, name, data_path, settings):
        return self.measure_probe("study", name, data_path, json.dumps(settings)).results

    def measure_peer(self, name, *arguments, task=None, **options):
        """Measure the script peers/`name`.py on `task`.

        The argument "distributed" starts one single-threaded process per core.
        """
        task_path, command = self.allocate_path().with_suffix(".npz"), [PEER_PYTHON]
        if "distributed" in arguments:
            command += ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
            command += ["--nproc-per-node", get_core_count()]
        if task:
            task.export_arrays(task_path)
        command += ["-m", f"experiments.benchmarks.peers.{name}", *arguments]
        return self.measure_command(command, BENCH_TASK=task_path, **options)

    def _measure_once(self, command, environment):
        log_path = self.allocate_path()
        with log_path.open("w") as log_file:
            start = time.perf_counter()
            process = subprocess.Popen(
                list(map(str, command)),
                env=_build_environment(environment),
                stdout=log_file,
                stderr=log_file,
                cwd=self._temporary_directory,
            )
            monitor = _MemoryMonitor(process.pid)
            monitor.start()
            exit_status = process.wait()
            seconds = time.perf_counter() - start
        monitor.stop_event.set()
        output = log_path.read_text()
        if exit_status:
            raise SystemExit(f"{command} exited with status {exit_status}:\n{output[-3000:]}")
        result_lines = [line for line in output.splitlines() if "RESULT {" in line]
        results = json.loads(result_lines[-1].partition("RESULT ")[2]) if result_lines else {}
        return Measurement(seconds, monitor.peak_bytes / 1e9, results)


def _build_environment(overrides):
    # Some machines pin OpenBLAS to an old kernel, which would slow fedasd and its peers unequally.
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")
    }
    variables |= {name: str(value) for name, value in overrides.items()}
    search_paths = overrides.get("PYTHONPATH", ROOT), os.environ.get("PYTHONPATH", ROOT)
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, search_paths))}


class _MemoryMonitor(threading.Thread):
    """Poll the resident memory of a process tree until `stop_event` is set."""

    def __init__(self, pid):
        super().__init__(daemon=True)
        self.process = psutil.Process(pid)
        self.peak_bytes = 0
        self.stop_event = threading.Event()

    def run(self):
        while not self.stop_event.wait(MEMORY_POLL_SECONDS):
            with suppress(psutil.Error, OSError, IndexError):
                processes = [self.process, *self.process.children(recursive=True)]
                tree_bytes = sum(process.memory_info().rss for process in processes)
                # The kernel's high-water mark includes a spike between two polls.
                status = Path(f"/proc/{self.process.pid}/status").read_text()
                high_water_bytes = 1024 * int(status.split("VmHWM:")[1].split()[0])
                self.peak_bytes = max(self.peak_bytes, tree_bytes, high_water_bytes)
