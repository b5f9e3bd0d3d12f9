"""Run stock_flower.py on a stock SuperLink and SuperNodes, on loopback, without TLS or masking."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from experiments.benchmarks.peers import task

APP_PYPROJECT = """
[project]
name = "stock"
version = "1.0.0"
[tool.flwr.app]
publisher = "bench"
[tool.flwr.app.components]
serverapp = "entry:server"
clientapp = "entry:client"
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


with TemporaryDirectory() as temporary_directory:
    home = Path(temporary_directory)
    app = Path(temporary_directory, "stock")
    port = find_free_port()
    app.mkdir()
    (app / "pyproject.toml").write_text(APP_PYPROJECT)
    (app / "entry.py").write_text(
        "from experiments.benchmarks.peers import stock_flower as s\n"
        "server = s.server\nclient = s.client\n"
    )
    (home / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\n'
        f'address = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    os.environ |= {
        "FLWR_HOME": temporary_directory,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    processes = [subprocess.Popen(["flower-superlink", "--insecure", "--port", str(port)])]
    try:
        time.sleep(5)
        for partition_id in range(task.load_settings()["clients"]):
            node_options = [
                "--superlink",
                f"127.0.0.1:{port}",
                "--port",
                str(find_free_port()),
                "--node-config",
                f"partition-id={partition_id}",
            ]
            processes.append(subprocess.Popen(["flower-supernode", "--insecure", *node_options]))
        subprocess.run(["flwr", "run", app, "--stream"], timeout=300, check=True)
    finally:
        for process in reversed(processes):
            process.terminate()
            process.wait()
