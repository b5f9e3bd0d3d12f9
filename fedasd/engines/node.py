"""One Flower node for several simulated clients, which returns the sum of their replies.

Replies are fixed-point integers, so summing them early changes no result, and it saves one message
per client.
"""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from math import prod

import numpy as np
from flwr.app import Context, RecordDict

from fedasd.arrays import convert_to_numpy
from fedasd.engines.base import ClientSpec
from fedasd.errors import FedasdError
from fedasd.federation import wire
from fedasd.federation.aggregation import SHAPE_MISMATCH_MESSAGE, format_site_failure
from fedasd.federation.client import Client, format_error_reason
from fedasd.federation.fixedpoint import Shapes, accumulate_chunks
from fedasd.federation.mechanisms import EncodedReply, add_site_axis, encode_replies
from fedasd.federation.query import Query
from fedasd.federation.site import SiteStack
from fedasd.models.resources import has_large_model, release_freed_memory

MAX_GROUP_VALUES = 2**15  # in the replies that are encoded together; more is no faster

ClientReply = tuple[Client, EncodedReply]


def _join_replies(replies: Iterable[ClientReply]) -> RecordDict:
    all_shapes, all_chunks = Shapes(), list[np.ndarray]()
    for _, (shapes, chunks) in replies:
        all_shapes |= shapes
        all_chunks += chunks
    return wire.pack_reply(all_shapes, all_chunks)


def _encode_group(
    query: Query, singletons: list[SiteStack], client: Client, shapes: Shapes
) -> EncodedReply | None:
    """Return the encoded sum of the replies, or None if one fails or does not have `shapes`."""
    with suppress(Exception):
        replies = [add_site_axis(query.compute(stack.sites[0])) for stack in singletons]
        arrays = {
            name: np.concatenate([convert_to_numpy(reply[name]) for reply in replies])
            for name in shapes
        }
        group_shapes, chunks = encode_replies(arrays, client.mechanism.build_fixed_point(query))
        if group_shapes == shapes:
            return shapes, list(chunks)
    return None


class SharedNode:
    """Runs its clients sequentially, in `thread_count` threads, or vectorized in stacks."""

    def __init__(self, specs: list[ClientSpec], thread_count: int = 1) -> None:
        # Largest first, so that no thread starts a large client when the others have finished.
        clients = [spec.build_client() for spec in specs]
        clients.sort(key=lambda client: -len(client.site.cohort))
        self._clients = {client.site.name: client for client in clients}
        self._site_names = tuple(self._clients)
        self._stack = SiteStack([client.site for client in clients])
        self._study, self._query_types = specs[0].site.study, specs[0].plan.query_types
        self._thread_count = thread_count
        self._thread_pool = ThreadPoolExecutor(thread_count) if thread_count > 1 else None
        self._has_large_model = has_large_model(self._study, specs[0].site.cohort.layout)

    def handle_query(self, content: RecordDict, context: Context) -> RecordDict:
        """Return the summed replies of the query's recipients on this node."""
        query = wire.unpack_query(content, self._query_types)
        with closing(self._iter_replies(query, content)) as replies:
            return self._sum_replies(replies) if query.is_summed else _join_replies(replies)

    def _sum_replies(self, replies: Iterable[ClientReply]) -> RecordDict:
        expected_shapes: Shapes = {}
        total: list[np.ndarray] = []
        for client, (shapes, chunks) in replies:
            expected_shapes = expected_shapes or shapes
            if shapes != expected_shapes:
                raise self._build_client_error(client, FedasdError(SHAPE_MISMATCH_MESSAGE))
            try:
                accumulate_chunks(total, chunks)
            except FedasdError as error:
                raise self._build_client_error(client, error) from None
            if self._has_large_model:  # releases each reply before the next is computed
                release_freed_memory()
        return wire.pack_reply(expected_shapes, (total.pop(0) for _ in range(len(total))))

    def _iter_replies(
        self, query: Query, content: RecordDict
    ) -> Generator[ClientReply, None, None]:
        is_protected = self._study.protects_each_reply
        stacks = self._stack.singletons if is_protected else query.split_stack(self._stack)
        # Within a stack, a site that is not a recipient contributes zeros.
        recipients = set(query.select_recipients(self._study, self._site_names))
        stacks = [stack for stack in stacks if any(site.name in recipients for site in stack.sites)]
        if self._thread_pool is None:
            is_unstacked = all(len(stack.sites) == 1 for stack in stacks)
            if query.is_summed and is_unstacked and not is_protected:
                yield from self._iter_grouped_replies(query, content, stacks)
            else:
                yield from (self._compute_reply(query, content, stack) for stack in stacks)
            return
        pending_futures: set[Future[ClientReply]] = set()
        try:
            while stacks or pending_futures:
                while stacks and len(pending_futures) < 2 * self._thread_count:
                    arguments = query, content, stacks.pop(0)
                    pending_futures.add(self._thread_pool.submit(self._compute_reply, *arguments))
                done_futures, pending_futures = wait(pending_futures, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done_futures)
        finally:
            # A client that is still running would change PyTorch's settings after their restore.
            wait([future for future in pending_futures if not future.cancel()])

    def _iter_grouped_replies(
        self, query: Query, content: RecordDict, singletons: list[SiteStack]
    ) -> Iterator[ClientReply]:
        """Encode small replies in groups, since a call to encode costs more than its arithmetic."""
        if not singletons:
            return
        client, (shapes, chunks) = self._compute_reply(query, content, singletons[0])
        yield client, (shapes, chunks)
        del chunks
        group_size = max(MAX_GROUP_VALUES // (1 + sum(map(prod, shapes.values()))), 1)
        for start in range(1, len(singletons), group_size):
            group = singletons[start : start + group_size]
            if len(group) > 1 and (reply := _encode_group(query, group, client, shapes)):
                yield client, reply
            else:  # site by site, which also names the site that caused an error
                yield from (self._compute_reply(query, content, stack) for stack in group)

    def _compute_reply(self, query: Query, content: RecordDict, stack: SiteStack) -> ClientReply:
        """Return the stack's reply. For a large model its chunks are encoded lazily."""
        client, is_stacked = self._clients[stack.sites[0].name], len(stack.sites) > 1
        try:
            if not query.is_summed:
                shapes, chunks = self._encode_each_reply(query, stack, client)
            elif is_stacked:
                fixed_point = client.mechanism.build_fixed_point(query)
                shapes, chunks = encode_replies(vars(query.compute_stacked(stack)), fixed_point)
            else:
                shapes, chunks = client.compute_protected_reply(query, content)
            return client, (shapes, chunks if self._has_large_model else list(chunks))
        except Exception as error:
            if is_stacked:  # repeat the query site by site, so that the error names the right one
                for singleton in stack.singletons:
                    self._compute_reply(query, content, singleton)
            raise self._build_client_error(client, error) from None

    def _encode_each_reply(self, query: Query, stack: SiteStack, client: Client) -> EncodedReply:
        """Encode the replies of the stack's recipients side by side, as arrays named FIELD/SITE."""
        if len(stack.sites) > 1:
            replies = vars(query.compute_stacked(stack))
        else:
            replies = add_site_axis(query.compute(client.site))
        recipients = query.select_recipients(self._study, tuple(site.name for site in stack.sites))
        arrays = {
            f"{name}/{site.name}": values[index : index + 1]
            for index, site in enumerate(stack.sites)
            for name, values in replies.items()
            if site.name in recipients
        }
        return encode_replies(arrays, client.mechanism.build_fixed_point(query))

    def _build_client_error(self, client: Client, error: Exception) -> FedasdError:
        """Name the failed site, unless it is the only one and the coordinator names it."""
        reason = format_error_reason(error)
        if len(self._site_names) == 1:
            return FedasdError(reason)
        return FedasdError(format_site_failure(client.site.name, reason))
