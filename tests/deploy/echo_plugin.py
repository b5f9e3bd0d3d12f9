"""A plug-in analysis with one query, whose size and duration the environment sets."""

import os
import time
from dataclasses import dataclass

import numpy as np

from fedasd import Query, Result


@dataclass(frozen=True)
class EchoSums:
    values: np.ndarray


@dataclass(frozen=True)
class Echo(Query[EchoSums]):
    """The coordinator's own values."""

    values: np.ndarray
    delay_seconds: float

    def compute(self, site):
        time.sleep(self.delay_seconds)
        return EchoSums(self.values)


def analyse(ask, study, context):
    values = np.arange(float(os.environ.get("ECHO_VALUE_COUNT", "3")))
    total = ask(Echo(values, float(os.environ.get("ECHO_DELAY_SECONDS", "0")))).values
    return Result({"echo": [{"is_correct": np.array_equal(total, len(context.sites) * values)}]})
