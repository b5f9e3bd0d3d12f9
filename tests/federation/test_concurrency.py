"""Independent computations whose queries share messages."""

import threading
from functools import partial
from itertools import chain

import pandas as pd
import pytest

import fedasd
from fedasd.engines.embedded import EmbeddedGrid
from fedasd.errors import FedasdError
from fedasd.federation import wire
from fedasd.federation.aggregation import Federation
from fedasd.federation.concurrency import QueryScheduler
from fedasd.runs import simulator
from tests.consortium import wait_until
from tests.deploy.centre_data import split_table

SETTINGS = {
    "training.method": "exact",
    "privacy.masking": True,
    "evaluation.folds": 2,
    "evaluation.baselines": ["local"],
}


@pytest.fixture(scope="module")
def run_recorded_study(generated_data_directory, tmp_path_factory):
    """Return a function that simulates the study, and returns the query names in each message."""
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv")
    data_paths = split_table(frame, tmp_path_factory.mktemp("tables"))

    def run_and_record(output_directory, batches_queries, interrupted_call=None):
        messages, send_messages = [], EmbeddedGrid.send_and_receive

        def record_messages(grid, outgoing):
            contents = wire.unpack_batch(outgoing[0].content)
            messages.append([wire.unpack_header(content).query for content in contents])
            if (
                interrupted_call
                and list_queries(messages).count("OddsGradient") == interrupted_call
            ):
                raise KeyboardInterrupt
            return send_messages(grid, outgoing)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(EmbeddedGrid, "send_and_receive", record_messages)
            federation_type = partial(Federation, batches_queries=batches_queries)
            patch.setattr(simulator, "Federation", federation_type)
            options = {"out": output_directory, "report": False, "workers": 1}
            fedasd.run("behavioral", data_paths, settings=SETTINGS, **options)
        return messages

    return run_and_record


@pytest.fixture(scope="module")
def sequential_run(run_recorded_study, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("sequential") / "run"
    return output_directory, run_recorded_study(output_directory, batches_queries=False)


def list_queries(messages):
    return sorted(chain.from_iterable(messages))


def read_tables(output_directory):
    return {path.name: path.read_bytes() for path in output_directory.glob("*.csv")}


def test_batches_carry_the_same_queries_and_give_the_same_tables(
    run_recorded_study, sequential_run, tmp_path
):
    expected_directory, sequential_messages = sequential_run
    messages = run_recorded_study(tmp_path / "run", batches_queries=True)
    assert ["Gradient", "OddsGradient"] in messages
    assert list_queries(messages) == list_queries(sequential_messages)
    assert read_tables(tmp_path / "run") == read_tables(expected_directory)


def test_run_interrupted_in_a_batch_resumes_to_the_same_tables(
    run_recorded_study, sequential_run, tmp_path
):
    expected_directory, sequential_messages = sequential_run
    with pytest.raises(KeyboardInterrupt):
        run_recorded_study(tmp_path / "run", batches_queries=True, interrupted_call=4)
    messages = run_recorded_study(tmp_path / "run", batches_queries=True)
    assert len(list_queries(messages)) < len(list_queries(sequential_messages))
    assert read_tables(tmp_path / "run") == read_tables(expected_directory)


@pytest.mark.parametrize("failing_index", [0, 1])
def test_error_in_either_function_is_raised_and_leaves_no_thread(failing_index):
    class EchoFederation(Federation):
        def run_queries(self, calls):
            return [query for query, _, _ in calls]

    def run_queries(index):
        for step in range(2 if index == failing_index else 5):
            assert scheduler.run_query((index, step), None) == (index, step)
        if index == failing_index:
            raise FedasdError(f"function {index}")

    scheduler = QueryScheduler(EchoFederation(None, None, {}, "", batches_queries=True))
    initial_threads = set(threading.enumerate())
    with pytest.raises(FedasdError, match=f"function {failing_index}"):
        scheduler.run_concurrently(partial(run_queries, 0), partial(run_queries, 1))
    wait_until(lambda: set(threading.enumerate()) <= initial_threads)
