"""The engine and worker interfaces, the shared Flower `Grid` base class, and remote calls."""

import pickle
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedasd.errors import FedasdError
from fedasd.federation.client import Client
from fedasd.federation.masking import Masker
from fedasd.federation.mechanisms import create_mechanism
from fedasd.federation.plan import QueryPlan
from fedasd.federation.site import Site
from fedasd.plugins import Plugins

COORDINATOR_NODE_ID, FIRST_NODE_ID = 1, 2


@dataclass(frozen=True)
class ClientSpec:
    """The picklable state from which one simulated client is built."""

    site: Site
    plan: QueryPlan
    private_key: bytes = b""  # empty without masking
    public_keys: dict[str, bytes] = field(default_factory=dict)  # by site name

    def build_client(self) -> Client:
        """Return the client, with its pairwise masking secrets derived."""
        masker = (
            Masker(self.site.name, self.private_key, self.public_keys) if self.private_key else None
        )
        return Client(self.site, create_mechanism(self.plan), masker)


class Engine(Protocol):
    """A runtime for simulated clients."""

    def start_clients(self, specs: list[ClientSpec]) -> tuple[Grid, list[int]]:
        """Replace any earlier clients, and return their grid and the node id for each spec."""


class WorkerLostError(FedasdError):
    """Raised when a worker process or Ray actor has died or is unreachable."""


class Worker(Protocol):
    """A process that executes remote calls, on this machine or on a Ray cluster."""

    def send_request(self, request: bytes) -> bytes:
        """Return the worker's `handle_request(request)`, or raise `WorkerLostError`."""

    def close(self) -> None:
        """Terminate the process."""


class StreamingGrid(Grid):
    """A grid whose `send_and_receive` yields replies as they arrive, to keep memory constant."""

    def __init__(self, node_ids: Iterable[int]) -> None:
        self._node_ids, self._run = list(node_ids), Run.create_empty(1)
        self._replies: dict[str, Message] = {}

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self._node_ids

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {reply.object_id: reply for reply in self.send_and_receive(messages)}
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [
            self._replies.pop(message_id)
            for message_id in message_ids
            if message_id in self._replies
        ]


def serialize_value(value: object, plugins: Plugins) -> bytes:
    """Pickle `value` for a worker. Plug-in modules go by value, since it cannot import them."""
    import cloudpickle

    with ExitStack() as stack:
        for module in plugins.function_modules:
            if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        # Unpickling `plugins` first executes their files before their classes are looked up.
        return cloudpickle.dumps((plugins, value))


def deserialize_value(content: bytes) -> Any:
    """Return the value that `serialize_value` pickled as `content`."""
    return pickle.loads(content)[1]


def call_in_worker(
    worker: Worker, plugins: Plugins, function: Callable[..., Any], *arguments: Any
) -> Any:
    """Return `function(*arguments)`, evaluated in `worker`, or re-raise its exception."""
    request = serialize_value((function, arguments), plugins)
    result, error = deserialize_value(worker.send_request(request))
    if error:
        raise error
    return result


def handle_request(request: bytes) -> bytes:
    """Execute a request from `call_in_worker`, and return the pickled (result, error) pair."""
    try:
        function, arguments = deserialize_value(request)
        return serialize_value((function(*arguments), None), Plugins())
    except Exception as error:
        if not isinstance(error, FedasdError):
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
        return serialize_value((None, error), Plugins())


def set_task_identity(task_id: int = 1, run_id: int = 1) -> None:
    """Set the process-wide ids that Flower requires before it constructs a `Message`."""
    TaskIdentity.task_id = task_id
    TaskIdentity.run_id = run_id
    TaskIdentity.node_id = COORDINATOR_NODE_ID
