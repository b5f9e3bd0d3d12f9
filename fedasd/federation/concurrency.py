"""Independent computations whose queries share exchanges, to save a network's round trips.

Each computation is ordinary sequential code. All but the first run in threads, as coroutines: only
one runs at a time, from one of its queries to the next. So no result depends on thread timing.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from fedasd.federation.fixedpoint import FixedPoint
from fedasd.federation.query import Query, Reply
from fedasd.federation.traffic import Traffic

if TYPE_CHECKING:  # importing Flower takes a quarter of a second
    from fedasd.federation.aggregation import Federation, QueryCall

_CANCELLED = object()


class Coroutine:
    """A function in its own thread, which is suspended at each query."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self.traffic = Traffic()
        self.pending_call: QueryCall | None = None  # None once the function has ended
        self._result: Any = None
        self._error: BaseException | None = None
        self._replies: SimpleQueue[Any] = SimpleQueue()
        self._calls: SimpleQueue[QueryCall | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._run_function, args=(function,), daemon=True)
        self.thread.start()

    def resume_function(self, reply: Any) -> None:
        """Return `reply` from the pending query, and wait for the next query or the end."""
        self._replies.put(reply)
        self.pending_call = self._calls.get()

    def cancel_function(self) -> None:
        """Raise `GeneratorExit` from the function's pending or next query."""
        self._replies.put(_CANCELLED)

    def suspend_function(self, call: QueryCall) -> Any:
        """In the function's thread, hand over `call` and wait for its reply."""
        self._calls.put(call)
        return self._wait_for_reply()

    def get_result(self) -> Any:
        """Return what the function returned, or raise what it raised."""
        if self._error:
            raise self._error
        return self._result

    def _wait_for_reply(self) -> Any:
        if (reply := self._replies.get()) is _CANCELLED:
            raise GeneratorExit
        return reply

    def _run_function(self, function: Callable[[], Any]) -> None:
        try:
            self._wait_for_reply()
            self._result = function()
        except BaseException as error:
            self._error = error
        self._calls.put(None)


class QueryScheduler:
    """Sends the pending query of every coroutine along with each query of the calling thread."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._coroutines: dict[threading.Thread, Coroutine] = {}

    def run_query(self, query: Query[Reply], encoding: FixedPoint) -> Reply:
        """Return the summed reply to `query`."""
        if coroutine := self._coroutines.get(threading.current_thread()):
            return coroutine.suspend_function((query, encoding, coroutine.traffic))
        return self._run_exchange((query, encoding, self._federation.traffic))[0]

    def run_concurrently(self, *functions: Callable[[], Any]) -> list[Any]:
        """Return each function's result, or raise the error of the first one that fails."""
        if self._coroutines or not self._federation.batches_queries:
            return [function() for function in functions]
        coroutines = [Coroutine(function) for function in functions[1:]]
        self._coroutines = {coroutine.thread: coroutine for coroutine in coroutines}
        try:
            for coroutine in coroutines:
                self._resume_coroutine(coroutine, None)
            results = [functions[0]()]
            for coroutine in coroutines:
                while coroutine.pending_call:
                    self._run_exchange()
                results.append(coroutine.get_result())
                self._federation.traffic.add_counts(coroutine.traffic)
            return results
        finally:
            for coroutine in coroutines:
                coroutine.cancel_function()
            self._coroutines = {}

    def _run_exchange(self, *calls: QueryCall) -> list[Any]:
        """Send `calls` with the coroutines' pending calls, and return the replies to `calls`."""
        pending_calls = {
            coroutine: coroutine.pending_call
            for coroutine in self._coroutines.values()
            if coroutine.pending_call
        }
        replies = self._federation.run_queries([*calls, *pending_calls.values()])
        for coroutine, reply in zip(pending_calls, replies[len(calls) :], strict=True):
            self._resume_coroutine(coroutine, reply)
        return replies[: len(calls)]

    def _resume_coroutine(self, coroutine: Coroutine, reply: Any) -> None:
        """Resume `coroutine` with the federation's traffic counters set to its own.

        Subtotals and checkpoints read and restore those counters, and must not mix two functions.
        """
        traffic = self._federation.traffic
        caller_traffic = replace(traffic)
        traffic.set_counts(coroutine.traffic)
        coroutine.resume_function(reply)
        coroutine.traffic.set_counts(traffic)
        traffic.set_counts(caller_traffic)
