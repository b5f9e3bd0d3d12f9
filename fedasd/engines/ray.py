"""The Ray engine: long-lived actors, one per core, that run clients or whole sweep points."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from threadpoolctl import threadpool_limits

from fedasd.engines.base import (
    FIRST_NODE_ID,
    ClientSpec,
    StreamingGrid,
    WorkerLostError,
    deserialize_value,
    handle_request,
    serialize_value,
    set_task_identity,
)
from fedasd.engines.embedded import EmbeddedGrid
from fedasd.engines.node import SharedNode
from fedasd.engines.ray_actors import ActorResources, count_actor_slots, start_actors
from fedasd.errors import FedasdError
from fedasd.federation import offline
from fedasd.federation.wire import SITE_ERROR_CODE
from fedasd.models.resources import raise_mmap_threshold
from fedasd.study import Study

CLIENT_OVERHEAD_ROW_COUNT = 10  # a client's fixed cost per query, in rows, for load balancing

RecordData = dict[str, dict[str, Any]]  # a `RecordDict` as built-in types


class SimulationActor:
    """A Ray actor that is either a node with some clients, or a `Worker` for sweep points."""

    def is_ready(self) -> bool:
        """Return True. The call completes only once the actor has started."""
        return True

    def start_clients(self, serialized_specs: bytes) -> None:
        """Replace this actor's clients with those of a serialized list of `ClientSpec`."""
        threadpool_limits(1)
        raise_mmap_threshold()
        self._grid = EmbeddedGrid(SharedNode(deserialize_value(serialized_specs)))

    def handle_query(self, query: RecordData) -> RecordData | str:
        """Return the sum of the clients' replies, or an error message."""
        message = Message(_build_records(query), FIRST_NODE_ID, MessageType.QUERY)
        (reply,) = self._grid.send_and_receive([message])
        return str(reply.error.reason) if reply.has_error() else _unwrap_records(reply.content)

    def handle_request(self, request: bytes) -> bytes:
        """Execute a request from `RayWorker.send_request`."""
        return handle_request(request)


class RayGrid(StreamingGrid):
    """A grid of actors, by node id. Each query is put in Ray's object store once for all."""

    def __init__(self, ray: Any, actors: dict[int, Any]) -> None:
        super().__init__(actors)
        set_task_identity()
        self._ray, self._actors = ray, actors

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        query_refs: dict[int, Any] = {}  # by the identity of the message's content
        pending_messages: dict[Any, Message] = {}  # by the reference to the reply
        for message in messages:
            if (content_id := id(message.content)) not in query_refs:
                query_refs[content_id] = self._ray.put(_unwrap_records(message.content))
            actor = self._actors[message.metadata.dst_node_id]
            pending_messages[actor.handle_query.remote(query_refs[content_id])] = message
        while pending_messages:
            (reply_ref,), _ = self._ray.wait(list(pending_messages))
            message, reply = pending_messages.pop(reply_ref), _get_result(self._ray, reply_ref)
            if isinstance(reply, str):
                yield Message(Error(SITE_ERROR_CODE, reply), reply_to=message)
            else:
                yield Message(_build_records(reply), reply_to=message)


class RayWorker:
    """The `Worker` backed by one `SimulationActor`."""

    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor

    def send_request(self, request: bytes) -> bytes:
        """Implement `Worker.send_request`."""
        return _get_result(self._ray, self._actor.handle_request.remote(request))

    def close(self) -> None:
        """Implement `Worker.close`."""
        self._ray.kill(self._actor)


class RayEngine:
    """The `Engine` on an initialized `ray` module, which is passed in to keep its import lazy."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._client_actors: list[Any] = []
        self._actor_resources = ActorResources()

    def start_clients(self, specs: list[ClientSpec]) -> tuple[RayGrid, list[int]]:
        """Implement `Engine.start_clients`."""
        study = specs[0].site.study
        actors = dict(enumerate(self._acquire_client_actors(study, len(specs)), FIRST_NODE_ID))
        assignments = _balance_clients(specs, list(actors))
        start_refs = [
            actors[node_id].start_clients.remote(
                serialize_value([specs[index] for index in indices], study.plugins)
            )
            for node_id, indices in assignments.items()
        ]
        for start_ref in start_refs:
            _get_result(self._ray, start_ref)
        node_ids = {index: node_id for node_id, indices in assignments.items() for index in indices}
        return RayGrid(self._ray, actors), [node_ids[index] for index in range(len(specs))]

    def count_worker_slots(self, studies: list[Study], memory_bytes: int) -> int:
        """Return how many of the sweep points `studies` the idle cluster can run concurrently."""
        return count_actor_slots(self._ray, self._get_resources(studies, memory_bytes))

    def start_workers(
        self, studies: list[Study], memory_bytes: int, max_count: int
    ) -> list[RayWorker]:
        """Start 1 to `max_count` workers for the sweep points `studies`. The caller closes them."""
        self.close()
        resources = self._get_resources(studies, memory_bytes)
        actors = start_actors(self._ray, SimulationActor, resources, max_count)
        return [RayWorker(self._ray, actor) for actor in actors]

    def close(self) -> None:
        """Terminate the actors that hold clients."""
        while self._client_actors:
            self._ray.kill(self._client_actors.pop())

    def _get_resources(self, studies: list[Study], memory_bytes: int = 0) -> ActorResources:
        return ActorResources.from_studies(studies, self._ray.cluster_resources(), memory_bytes)

    def _acquire_client_actors(self, study: Study, client_count: int) -> list[Any]:
        """Reuse the last point's actors if they are alive and suitable, and fill free slots."""
        resources = self._get_resources([study])
        try:
            for actor in self._client_actors:
                _get_result(self._ray, actor.is_ready.remote())
        except WorkerLostError:
            self.close()
        if resources != self._actor_resources:
            self.close()
        self._actor_resources, actor_count = resources, len(self._client_actors)
        missing_count = min(count_actor_slots(self._ray, resources), client_count) - actor_count
        if not actor_count or (
            missing_count > 0 and resources.count_actors(self._ray.available_resources())
        ):
            self._client_actors += start_actors(
                self._ray, SimulationActor, resources, missing_count, is_optional=actor_count > 0
            )
        return self._client_actors[:client_count]


@contextmanager
def start_ray_engine() -> Iterator[RayEngine]:
    """Start Ray, or join the cluster at RAY_ADDRESS. A Ray that the caller started stays up."""
    environment = offline.build_ray_environment() | {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
    with patch.dict(os.environ, environment):
        try:
            import ray
        except ImportError:
            raise FedasdError("Ray is not installed. Omit --engine ray.") from None
        owns_runtime, address = not ray.is_initialized(), os.environ["RAY_ADDRESS"]
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address == "local":
            options |= {"include_dashboard": False, "resources": offline.RAY_RESOURCES}
        try:
            if owns_runtime:
                ray.init(address, **options)
        except (ConnectionError, ValueError):
            raise FedasdError(
                f"Cannot connect to a Ray cluster at {address}. Start it, or unset RAY_ADDRESS."
            ) from None
    engine = RayEngine(ray)
    try:
        yield engine
    finally:
        if owns_runtime:
            ray.shutdown()
        else:
            engine.close()


def _unwrap_records(content: RecordDict) -> RecordData:
    return {name: dict(record) for name, record in content.items()}


def _build_records(data: RecordData) -> RecordDict:
    return RecordDict({name: ConfigRecord(record) for name, record in data.items()})


def _get_result(ray: Any, object_ref: Any) -> Any:
    """Return `ray.get(object_ref)`, with Ray's exceptions converted to fedasd's."""
    try:
        return ray.get(object_ref)
    except ray.exceptions.RayTaskError as error:
        raise FedasdError(
            f"A Ray worker could not load the study ({type(error.cause).__name__}). Install the "
            "same version of fedasd, and your plug-ins' dependencies, on every node."
        ) from None
    except ray.exceptions.RayError as error:
        raise WorkerLostError(f"Ray lost a worker ({type(error).__name__}).") from None


def _balance_clients(specs: list[ClientSpec], node_ids: list[int]) -> dict[int, list[int]]:
    """Return each node's indices into `specs`, assigned largest first to the least loaded node."""
    assignments: dict[int, list[int]] = {node_id: [] for node_id in node_ids}
    loads = dict.fromkeys(node_ids, 0)
    for index in sorted(range(len(specs)), key=lambda index: -len(specs[index].site.cohort)):
        node_id = min(loads, key=loads.__getitem__)
        assignments[node_id].append(index)
        loads[node_id] += len(specs[index].site.cohort) + CLIENT_OVERHEAD_ROW_COUNT
    return assignments
