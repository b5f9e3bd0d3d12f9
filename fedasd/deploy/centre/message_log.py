"""A centre's append-only log of messages, which also holds a second copy of each run's cost."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

MESSAGE_LOG_FILE = "questions.jsonl"
COSTS_KEY = "costs"  # in an entry: the cumulative cost of each run whose cost is new or has risen

LogEntry = dict[str, Any]  # one line of MESSAGE_LOG_FILE
RunCosts = dict[str, float]  # by run id


class MessageLog:
    """The message log in one centre directory."""

    def __init__(self, centre_directory: Path) -> None:
        self.centre_directory = centre_directory
        self._file_size: int | None = None  # after the latest `append_entry`

    @cached_property
    def run_costs(self) -> RunCosts:
        """The highest logged cost of each private run. The file is read only once."""
        run_costs: RunCosts = {}
        for entry in read_log_entries(self.centre_directory):
            for run_id, cost in entry.get(COSTS_KEY, {}).items():
                run_costs[run_id] = max(cost, run_costs.get(run_id, 0))
        return run_costs

    def add_run_costs(self, entry: LogEntry, run_costs: RunCosts) -> None:
        """Add to `entry` those of `run_costs` that the log lacks or understates."""
        for run_id, cost in run_costs.items():
            if run_id not in self.run_costs or cost > self.run_costs[run_id]:
                entry.setdefault(COSTS_KEY, {})[run_id] = self.run_costs[run_id] = cost

    def append_entry(self, entry: LogEntry) -> None:
        """Write `entry` as one line, with all costs if the file was replaced or a write failed."""
        with (self.centre_directory / MESSAGE_LOG_FILE).open("ab") as file:
            if self._file_size not in (None, file.tell()) and self.run_costs:
                entry = entry | {COSTS_KEY: self.run_costs}
            line = f"{json.dumps(entry)}\n".encode()
            self._file_size = file.tell() + len(line)
            file.write(line)


def read_log_entries(centre_directory: Path) -> Iterator[LogEntry]:
    """Yield the intact entries of the message log, oldest first."""
    path = centre_directory / MESSAGE_LOG_FILE
    if not path.exists():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        for line in file:
            # A power failure can truncate a line, and the next entry is then appended to it.
            for text in (line, line[max(0, line.rfind('{"time"')) :]):
                try:
                    entry = json.loads(text)
                except ValueError:
                    continue
                yield entry
                break
