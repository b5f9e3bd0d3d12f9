"""The engine on Flower's own simulation runtime, as `flwr run .` starts it.

Flower fixes the number of nodes before the app starts, so each node hosts a share of the clients.
It routes any node's message to any of its workers, so a client cannot keep state in memory. Each
client's rows and scores are stored in a private directory, which is deleted after the run.
"""

import logging
import shutil
import time
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message
from flwr.serverapp import Grid
from threadpoolctl import threadpool_limits

from fedasd.engines.base import ClientSpec, deserialize_value, serialize_value
from fedasd.engines.node import SharedNode
from fedasd.errors import FedasdError
from fedasd.federation import wire
from fedasd.storage import DirectoryStore, get_cache_directory

STARTUP_TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.1


class FlowerEngine:
    """The `Engine` on the `Grid` that Flower passes to a ServerApp, as a context manager."""

    def __init__(self, grid: Grid, run_id: int) -> None:
        self._grid, self._state_directory = grid, _get_state_directory(run_id)

    def __enter__(self) -> "FlowerEngine":
        _wait_for_ray()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._delete_client_state()

    def start_clients(self, specs: list[ClientSpec]) -> tuple[Grid, list[int]]:
        """Implement `Engine.start_clients`, assigning `specs` to the nodes in round-robin order."""
        node_ids = sorted(self._grid.get_node_ids())[: len(specs)]
        self._delete_client_state()
        # Flower streams this logger, so each sweep point is reported as it starts.
        logging.getLogger("flwr").info("Running %d clients on %d nodes", len(specs), len(node_ids))
        study = specs[0].site.study
        directory = self._state_directory / study.digest
        stored_specs = [
            replace(spec, site=replace(spec.site, store=DirectoryStore(directory / str(index))))
            for index, spec in enumerate(specs)
        ]
        for index, node_id in enumerate(node_ids):
            content = serialize_value(stored_specs[index :: len(node_ids)], study.plugins)
            _get_spec_path(directory, node_id).write_bytes(content)
        return self._grid, [node_ids[index % len(node_ids)] for index in range(len(specs))]

    def _delete_client_state(self) -> None:
        shutil.rmtree(self._state_directory, ignore_errors=True)


def _wait_for_ray() -> None:
    """Block until Flower, in another thread, has registered its nodes and then started Ray.

    Ray's processes inherit `sys.path` as it is at that moment. Importing OpenCV temporarily adds a
    directory to it that shadows the `typing` module, so no data may be read or generated earlier.
    """
    import ray

    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while not ray.is_initialized():
        if time.monotonic() > deadline:
            raise FedasdError(
                f"Flower's simulation did not start within {STARTUP_TIMEOUT_SECONDS} seconds. "
                "`flwr run` supports only the local simulation; for real centres, see "
                "docs/deployment.md."
            )
        time.sleep(POLL_INTERVAL_SECONDS)


def load_node(message: Message, context: Context) -> SharedNode:
    """Return the clients that `context.node_id` hosts in the sweep point of `message`."""
    directory = _get_state_directory(context.run_id) / wire.unpack_header(message.content).study
    nodes = _get_node_cache(directory)
    if context.node_id not in nodes:
        threadpool_limits(1)
        specs = deserialize_value(_get_spec_path(directory, context.node_id).read_bytes())
        nodes[context.node_id] = SharedNode(specs)
    return nodes[context.node_id]


@lru_cache(maxsize=1)
def _get_node_cache(point_directory: Path) -> dict[int, SharedNode]:
    """Return this worker's loaded nodes by id. Another `point_directory` releases their rows."""
    return {}


def _get_state_directory(run_id: int) -> Path:
    return get_cache_directory("flower") / str(run_id)


def _get_spec_path(point_directory: Path, node_id: int) -> Path:
    return point_directory / f"node-{node_id}"
