"""Environment variables that stop Flower and Ray from contacting external hosts."""

import os
from pathlib import Path

OFFLINE_VARIABLES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # `ray start` pings this address even when statistics are off.
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
}
# Binds Ray to loopback. By default it determines its address through a public DNS server.
LOCAL_RAY_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# An explicit TPU count disables Ray's TPU detection.
RAY_RESOURCES = {"TPU": 0}


def disable_telemetry() -> None:
    """Set `OFFLINE_VARIABLES` for this process and its child processes."""
    os.environ.update(OFFLINE_VARIABLES)


def build_ray_environment() -> dict[str, str]:
    """Return the environment variables for starting Ray.

    Ray has no option that disables its cloud metadata probe. It skips the probe if the home
    directory contains a cluster configuration, so the home is a cache directory with an empty one.
    """
    from fedasd.storage import get_cache_directory

    home, address = get_cache_directory("ray-home"), os.environ.get("RAY_ADDRESS") or "local"
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    return {
        **OFFLINE_VARIABLES,
        **(LOCAL_RAY_VARIABLES if address == "local" else {}),
        "RAY_ADDRESS": address,  # if unset, Ray waits for the last cluster that ran on this host
        "HOME": str(home),
        "USERPROFILE": str(home),  # on Windows, `os.path.expanduser` reads this and ignores HOME
        "FEDASD_CACHE": str(home.parent),
        "FLWR_HOME": os.environ.get("FLWR_HOME", str(Path.home() / ".flwr")),
    }
