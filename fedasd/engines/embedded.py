"""The embedded engine, which runs all clients in this process."""

from collections.abc import Iterable, Iterator

from flwr.app import Context, Message, RecordDict

from fedasd.engines.base import FIRST_NODE_ID, ClientSpec, StreamingGrid, set_task_identity
from fedasd.engines.node import SharedNode
from fedasd.federation.client import build_client_app
from fedasd.models.resources import choose_thread_count


class EmbeddedGrid(StreamingGrid):
    """A grid that calls the ClientApp directly, on one node that holds all clients."""

    def __init__(self, node: SharedNode) -> None:
        super().__init__([FIRST_NODE_ID])
        set_task_identity()
        self._app = build_client_app(node.handle_query)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        for message in messages:
            yield self._app(message, Context(1, FIRST_NODE_ID, {}, RecordDict(), {}))


class EmbeddedEngine:
    """The `Engine` that uses one in-process node, with threads for large sites."""

    def start_clients(self, specs: list[ClientSpec]) -> tuple[EmbeddedGrid, list[int]]:
        """Implement `Engine.start_clients`."""
        sites_by_size = sorted((spec.site for spec in specs), key=lambda site: len(site.cohort))
        median_site = sites_by_size[len(specs) // 2]
        thread_count = choose_thread_count(median_site.study, median_site.cohort, len(specs))
        return EmbeddedGrid(SharedNode(specs, thread_count)), [FIRST_NODE_ID] * len(specs)
