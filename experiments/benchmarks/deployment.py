"""Time the exact adult study at three centres, in this checkout and in another, side by side.

    python -m experiments.benchmarks.deployment DATA_DIRECTORY BASELINE_CHECKOUT

Each checkout runs through its own command line. The centres reach the gateway directly, or through
a loopback proxy that adds a round-trip latency. The time is that of `fedasd coordinator run`.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomlkit

from tests.consortium import find_free_port, wait_until

ROOT = Path(__file__).parents[2]
ADULT_PATH = "screening/as-saved/autism_screening.csv"
CENTRE_NAMES = ("a", "b", "c")
TIMEOUT_SECONDS = 600


class DelayingProxy:
    """A TCP proxy to the loopback `target_port` that adds `latency_seconds` to each round trip."""

    def __init__(self, target_port, latency_seconds):
        self.port = find_free_port()
        self.request_count = 0  # how often a client sent data after having received some
        self._target_port, self._latency_seconds = target_port, latency_seconds
        threading.Thread(target=asyncio.run, args=(self._serve_connections(),), daemon=True).start()

    async def _serve_connections(self):
        server = await asyncio.start_server(self._forward_connection, "127.0.0.1", self.port)
        await server.serve_forever()

    async def _forward_connection(self, client_reader, client_writer):
        await asyncio.sleep(self._latency_seconds)  # the TCP handshake
        was_request = False

        def count_request(is_request):
            nonlocal was_request
            self.request_count += is_request and not was_request
            was_request = is_request

        with suppress(OSError):
            reader, writer = await asyncio.open_connection("127.0.0.1", self._target_port)
            await asyncio.gather(
                self._copy_stream(client_reader, writer, lambda: count_request(True)),
                self._copy_stream(reader, client_writer, lambda: count_request(False)),
            )
        client_writer.close()

    async def _copy_stream(self, reader, writer, on_chunk):
        loop, delay_seconds = asyncio.get_running_loop(), self._latency_seconds / 2
        with suppress(OSError):
            while chunk := await reader.read(2**20):
                on_chunk()
                loop.call_later(delay_seconds, writer.write, chunk)
        await asyncio.sleep(delay_seconds)
        writer.close()


@dataclass(frozen=True)
class Measurement:
    seconds: float
    cpu_seconds: float  # of the command and all the services
    request_count: int  # of the centres; 0 without a proxy
    results: bytes  # results.csv


class Deployment:
    """A coordinator and three centres that run the code in `checkout`."""

    def __init__(self, checkout, directory, table_path, latency_seconds):
        self.directory, self.processes, self.run_count = directory, [], 0
        self.environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        directory.mkdir()
        port = find_free_port()
        self.proxy = DelayingProxy(port, latency_seconds) if latency_seconds else None
        address = f"127.0.0.1:{self.proxy.port if self.proxy else port}"
        options = "--host", "127.0.0.1", "--listen", "127.0.0.1", "--port", port
        self.run_cli("coordinator", "init", "hub", *options)
        header, *lines = table_path.read_text().splitlines(keepends=True)
        for index, name in enumerate(CENTRE_NAMES):
            self.run_cli("centre", "init", name, "--name", name, "--coordinator", address)
            (directory / name / "data.csv").write_text("".join([header, *lines[index::3]]))
            entry = {"study": "behavioral", "data": "data.csv", "set": {"training.method": "exact"}}
            settings = {"name": name, "coordinator": address, "allow_exact_sums": True}
            content = tomlkit.dumps(settings | {"accept": [entry]})
            (directory / name / "centre.toml").write_text(content)
            shutil.copy(directory / "hub/ca.pem", directory / name)
        card_paths = [directory / name / f"{name}.card" for name in CENTRE_NAMES]
        self.run_cli("coordinator", "admit", "hub", *card_paths)
        for name in CENTRE_NAMES:
            for card_path in card_paths:
                shutil.copy(card_path, directory / name / "peers")

    def start_cli(self, *arguments):
        with (self.directory / "output.log").open("a") as log_file:
            return subprocess.Popen(
                [sys.executable, "-m", "fedasd", *map(str, arguments)],
                cwd=self.directory,
                env=self.environment,
                stdout=log_file,
                stderr=log_file,
            )

    def run_cli(self, *arguments):
        if self.start_cli(*arguments).wait():
            raise SystemExit(self.read_log()[-3000:])

    def read_log(self):
        return (self.directory / "output.log").read_text()

    @contextmanager
    def run_services(self):
        with ExitStack() as stack:
            for role, name in [("coordinator", "hub"), *(("centre", n) for n in CENTRE_NAMES)]:
                process = stack.enter_context(self.start_cli(role, "serve", name))
                stack.callback(process.terminate)
                self.processes.append(psutil.Process(process.pid))
            wait_until(
                lambda: self.read_log().count("Connected") >= len(CENTRE_NAMES), TIMEOUT_SECONDS
            )
            yield

    def count_cpu_seconds(self):
        """Return the CPU time of the services and of this process's finished children."""
        descendants = [child for p in self.processes for child in p.children(recursive=True)]
        service_seconds = sum(sum(p.cpu_times()[:2]) for p in self.processes + descendants)
        return service_seconds + os.times().children_user + os.times().children_system

    def count_requests(self):
        return self.proxy.request_count if self.proxy else 0

    def measure_study(self):
        for name in CENTRE_NAMES:
            self.run_cli("centre", "approve", name, "--yes")
        self.run_count += 1
        output_directory = self.directory / f"run-{self.run_count}"
        options = "--set", "training.method=exact", "--no-report", "--out", output_directory
        start_cpu_seconds, start_request_count = self.count_cpu_seconds(), self.count_requests()
        start_time = time.perf_counter()
        self.run_cli("coordinator", "run", "hub", "behavioral", *options)
        measurement = Measurement(
            time.perf_counter() - start_time,
            self.count_cpu_seconds() - start_cpu_seconds,
            self.count_requests() - start_request_count,
            (output_directory / "results.csv").read_bytes(),
        )
        report_count = self.run_count * len(CENTRE_NAMES)
        # Each centre now writes its local report, which must not overlap the next measurement.
        wait_until(lambda: self.read_log().count(" report: ") >= report_count, TIMEOUT_SECONDS)
        return measurement


def measure_checkout(checkout, directory, table_path, latency_seconds, repeats):
    """Print the median of `repeats` runs at the same centres, and return its seconds."""
    deployment = Deployment(checkout, directory, table_path, latency_seconds)
    with deployment.run_services():
        measurements = [deployment.measure_study() for _ in range(repeats)]
    assert len({measurement.results for measurement in measurements}) == 1
    seconds = statistics.median(measurement.seconds for measurement in measurements)
    cpu_seconds = statistics.median(measurement.cpu_seconds for measurement in measurements)
    cells = (
        f"{latency_seconds * 1000:g} ms",
        str(checkout),
        f"{seconds:.2f} s",
        ", ".join(f"{measurement.seconds:.2f}" for measurement in measurements),
        f"{cpu_seconds:.1f} s",
        str(measurements[-1].request_count or ""),
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return seconds


def compare_checkouts():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("baseline_checkout", type=Path)
    parser.add_argument("--latencies", type=float, nargs="+", default=[0, 100], help="in ms")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    table_path = arguments.data_directory / ADULT_PATH
    print("| Latency | Checkout | Median | Each run | CPU | Centres' requests |")
    print("| --- " * 6 + "|")
    for latency in arguments.latencies:
        with tempfile.TemporaryDirectory() as directory:
            baseline_seconds, seconds = (
                measure_checkout(
                    checkout, Path(directory, name), table_path, latency / 1000, arguments.repeats
                )
                for name, checkout in (("baseline", arguments.baseline_checkout), ("this", ROOT))
            )
        print(f"| {latency:g} ms | Speed-up | {baseline_seconds / seconds:.1f}x | | | |")


if __name__ == "__main__":
    compare_checkouts()
