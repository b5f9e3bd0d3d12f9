"""Graph capture and replay, with `torch.cuda.CUDAGraph` emulated on the CPU.

The emulation has a graph's semantics: a replay runs no Python code, and uses the tensors of the
capture. It does not test CUDA's streams, allocator or kernels; `pytest -k cuda` does.
"""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fedasd.models.batched import graphs
from fedasd.models.batched.runtime import release_runtime
from tests.support import get_weights
from tests.training.plain_federation import build_study, train_with_fedasd

# A read by the host, and a tensor made from host values. CUDA cannot capture either.
HOST_OPERATIONS = ("_local_scalar_dense", "nonzero", "equal", "lift_fresh")
TWO_ROUNDS = {"training__rounds": 2}
# The pooled baseline scores three folds' rows in one call, which takes several replays.
FACIAL_SETTINGS = {
    "data__size": 16,
    "training__method": "scaffold",
    "evaluation__scheme": "kfold",
    "evaluation__folds": 3,
    "evaluation__baselines": ["pooled"],
}
SMALL_GAN = {"augment__samples": 40, "augment__epochs": 2, "augment__scale": 0.002}


def list_tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class EmulatedGraph(TorchDispatchMode):
    """Records the operations of a capture, undoes their effects, and repeats them on a replay."""

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten_values, self.replay_count = [], [], 0

    def capture_begin(self, capture_error_mode):
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, values in reversed(self.overwritten_values):
            tensor.data.copy_(values)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in HOST_OPERATIONS:
            raise RuntimeError(f"{function} cannot be captured")
        kwargs, is_mutating = kwargs or {}, function._schema.is_mutable
        if is_mutating:
            self.overwritten_values += [(tensor, tensor.clone()) for tensor in list_tensors(args)]
        result = function(*args, **kwargs)
        if not function.is_view and torch.Tag.inplace_view not in function.tags:
            outputs = [] if is_mutating else list_tensors(result)
            self.operations.append((function, args, kwargs, outputs))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, outputs in self.operations:
            results = list_tensors(function(*args, **kwargs))
            for output, values in zip(outputs, results, strict=False):
                output.data.copy_(values)


@pytest.fixture
def emulate_graphs(monkeypatch):
    """Return a function that enables the emulation, and returns the list that collects graphs."""
    created_graphs = []

    def create_graph():
        created_graphs.append(EmulatedGraph())
        return created_graphs[-1]

    def enable_emulation():
        release_runtime()
        monkeypatch.setattr(graphs, "supports_graphs", lambda device: True)
        monkeypatch.setattr(graphs, "get_capture_stream", Mock())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", create_graph)
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        for name in ("current_stream", "get_sync_debug_mode", "set_sync_debug_mode"):
            monkeypatch.setattr(torch.cuda, name, Mock())
        return created_graphs

    return enable_emulation


@pytest.mark.parametrize("device", ["vectorized cpu"], indirect=True)
@pytest.mark.parametrize(
    ("study", "data", "settings"),
    [
        ("facial", "photos", FACIAL_SETTINGS | TWO_ROUNDS),
        ("abide-attention", "fmri", {"training__method": "fedprox"} | TWO_ROUNDS),
        ("abide", "fmri", {"model__kind": "mlp"} | SMALL_GAN | TWO_ROUNDS),
        ("abide", "fmri", {"model__kind": "attention", "privacy__epsilon": 8, "privacy__steps": 3}),
    ],
)
def test_replayed_steps_are_bitwise_equal_to_eager_steps(
    study, data, settings, device, emulate_graphs, run_study, generated_data_directory
):
    settings = {"model__device": device, "evaluation__scheme": "holdout"} | settings
    expected = run_study(study, generated_data_directory / data, 2, **settings)
    created_graphs = emulate_graphs()
    run = run_study(study, generated_data_directory / data, 2, **settings)
    assert run.results.equals(expected.results)
    assert np.array_equal(get_weights(run), get_weights(expected))
    assert created_graphs and all(graph.replay_count for graph in created_graphs)


@pytest.mark.parametrize("device", ["vectorized cpu"], indirect=True)
def test_plugin_loss_and_optimizer_are_replayed_under_ditto(
    device, emulate_graphs, plugin_directory
):
    study = build_study(plugin_directory / "focal.py", "focal", {"device": device}, method="ditto")
    _, expected = train_with_fedasd(study)
    created_graphs = emulate_graphs()
    assert np.array_equal(train_with_fedasd(study)[1], expected)
    assert len(created_graphs) == 3  # the personal step, the global step and scoring
    assert all(graph.replay_count for graph in created_graphs)


@pytest.mark.parametrize("reads_on_host", [False, True])
def test_each_call_takes_one_step_whether_or_not_it_is_captured(reads_on_host, emulate_graphs):
    created_graphs, total = emulate_graphs(), torch.zeros(())

    def add_values(values):
        total.add_(values.sum())
        return total * (values[0].item() if reads_on_host else values[0])

    runner = graphs.StepRunner(torch.device("cpu"), is_padded=True)
    totals = [runner.run_step(add_values, torch.ones(size)).item() for size in (2, 2, 3, 2, 3)]
    assert totals == [2, 4, 7, 9, 12]
    assert [graph.replay_count for graph in created_graphs] == ([0, 0] if reads_on_host else [2, 1])
