"""The coordinator's side of an exchange: broadcast queries and sum the replies."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedasd.errors import FedasdError, ResumableError, SiteFailureError
from fedasd.federation import wire
from fedasd.federation.fixedpoint import FixedPoint, accumulate_chunks
from fedasd.federation.query import Query
from fedasd.federation.traffic import Traffic
from fedasd.storage import Arrays
from fedasd.study import Study

QueryCall = tuple[Query, FixedPoint, Traffic]  # a query, its encoding, and the counters it adds to
SHAPE_MISMATCH_MESSAGE = (
    "the array shapes of its reply differ from those of the other sites. Check that it has the "
    "same features and the same version of fedasd."
)


@dataclass
class ReplyTotal:
    """The replies to `query` so far: their sum, or all of them if the query is not summed."""

    query: Query
    shapes: dict[str, Any] = field(default_factory=dict)
    chunks: list[np.ndarray] = field(default_factory=list)

    @property
    def byte_count(self) -> int:
        """The size of the encoded total."""
        return sum(chunk.nbytes for chunk in self.chunks)

    def add_reply(self, site_name: str, content: RecordDict) -> None:
        """Add the packed reply of one node."""
        shapes_json, chunks = wire.unpack_reply(content)
        shapes = json.loads(shapes_json)
        if not self.query.is_summed:
            self.chunks += chunks
        elif self.chunks and (
            list(shapes.items()) != list(self.shapes.items()) or len(chunks) != len(self.chunks)
        ):
            raise FedasdError(f"{site_name}: {SHAPE_MISMATCH_MESSAGE}")
        else:
            accumulate_chunks(self.chunks, chunks)
        self.shapes |= shapes

    def decode_reply(self, encoding: FixedPoint, site_names: tuple[str, ...]) -> Any:
        """Return the total of `site_names` as the query's reply type."""
        arrays = encoding.decode_chunks(self.chunks, self.shapes)
        if not self.query.is_summed:
            arrays = _stack_sites(arrays, site_names)
        return self.query.get_reply_type()(**arrays)


@dataclass
class Federation:
    """The coordinator's connection to the sites of one sweep point."""

    study: Study
    grid: Grid
    node_ids: dict[str, int]  # Flower node ids by site name; simulated sites may share a node
    run_id: str  # random and independent of the seed, because masks are derived from it
    on_exchange: Callable[[Query], None] = lambda query: None
    batches_queries: bool = False  # whether independent queries share a message; requires masks
    traffic: Traffic = field(default_factory=Traffic, init=False)

    @property
    def site_names(self) -> tuple[str, ...]:
        """The names of all sites."""
        return tuple(self.node_ids)

    def run_queries(self, calls: Sequence[QueryCall]) -> list[Any]:
        """Send the queries in one message, and return the decoded sum of the replies to each.

        They must have the same recipients, as all queries do when replies are masked.
        """
        queries = [query for query, _, _ in calls]
        self.on_exchange(queries[0])
        recipients = queries[0].select_recipients(self.study, self.site_names)
        contents = [self._pack_query(query) for query in queries]
        query_sizes = [wire.count_array_bytes(content) for content in contents]
        totals = [ReplyTotal(query) for query in queries]
        for site_name, content in self.broadcast_message(wire.pack_batch(contents), recipients):
            _add_replies(totals, site_name, wire.unpack_batch(content))
            del content  # so that at most one site's reply is in memory
        del contents  # frees a copy of the model before the sum is decoded
        replies = []
        for (query, encoding, traffic), total, size in zip(calls, totals, query_sizes, strict=True):
            reply_count = len(recipients) if query.is_summed else 1
            traffic.add_counts(Traffic(1, len(recipients) * size + reply_count * total.byte_count))
            replies.append(total.decode_reply(encoding, recipients))
        return replies

    def _pack_query(self, query: Query) -> RecordDict:
        site_count = len(self.node_ids)
        header = wire.QueryHeader(query.wire_name, self.run_id, self.study.digest, site_count)
        return wire.pack_query(query, header)

    def broadcast_message(
        self, content: RecordDict, site_names: tuple[str, ...], collect_all_errors: bool = False
    ) -> Iterator[tuple[str, RecordDict]]:
        """Send `content` to the nodes of `site_names`, and yield (site name, reply) on arrival.

        If a node returns an error or does not reply, raise `SiteFailureError` or `ResumableError`,
        naming the site. With `collect_all_errors`, wait for the remaining nodes first.
        """
        pending, errors = {self.node_ids[name]: name for name in site_names}, []
        failed_names = []
        messages = [Message(content, node_id, MessageType.QUERY) for node_id in pending]
        for reply in self.grid.send_and_receive(messages):
            name = pending.pop(reply.metadata.src_node_id, "a site")
            if reply.has_error():
                reason = "".join(filter(str.isprintable, " ".join(str(reply.error.reason).split())))
                # A node that hosts several sites has already named the one that failed.
                is_shared_node = Counter(self.node_ids.values())[reply.metadata.src_node_id] > 1
                errors.append(reason if is_shared_node else format_site_failure(name, reason))
                if reply.error.code != wire.RESUMABLE_SITE_ERROR_CODE:
                    failed_names.append(name)
                if not collect_all_errors:
                    break
            else:
                yield name, reply.content
            del reply
        if failed_names:
            raise SiteFailureError(" ".join(sorted(errors)), failed_names)
        if errors:
            raise ResumableError(f"{' '.join(sorted(errors))} Then repeat the command to resume.")
        if pending:
            unresponsive = ", ".join(pending.values())
            raise ResumableError(f"No answer from {unresponsive}. Run the same command to resume.")


def format_site_failure(site_name: str, reason: str) -> str:
    """Return the error message for a site that failed with `reason`."""
    return f"{site_name} stopped the study: {reason}"


def _add_replies(totals: list[ReplyTotal], site_name: str, replies: list[RecordDict]) -> None:
    if len(replies) != len(totals):
        raise FedasdError(f"{site_name}: {SHAPE_MISMATCH_MESSAGE}")
    for total, reply in zip(totals, replies, strict=True):
        total.add_reply(site_name, reply)


def _stack_sites(arrays: Arrays, site_names: tuple[str, ...]) -> Arrays:
    """Return each field of the `arrays` named FIELD/SITE, with a row for each of `site_names`."""
    fields = dict.fromkeys(name.partition("/")[0] for name in arrays)
    return {name: np.stack([arrays[f"{name}/{site}"] for site in site_names]) for name in fields}
