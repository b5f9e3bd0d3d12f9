"""Replaying a step as a CUDA graph, which launches all its kernels in one call."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache

import torch

StepFunction = Callable[..., torch.Tensor]


def supports_graphs(device: torch.device) -> bool:
    """Return whether steps on `device` can be captured as graphs."""
    return device.type == "cuda"


@cache
def get_capture_stream() -> torch.cuda.Stream:
    """Return the one side stream for captures. cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


@dataclass(frozen=True)
class CapturedStep:
    """A CUDA graph, and the tensors at the addresses that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    output: torch.Tensor

    def replay_graph(self, inputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
        """Return the output for `inputs`, in a tensor that the next replay overwrites."""
        for static_input, values in zip(self.inputs, inputs, strict=True):
            static_input.copy_(values)
        self.graph.replay()
        return self.output


class StepRunner:
    """Runs one step function: on CUDA and with padded inputs, as one graph for each input shape.

    The function is passed to each call. Storing a bound method would make a reference cycle, and
    its owner's device memory would stay allocated until the next garbage collection.
    """

    def __init__(self, device: torch.device, is_padded: bool) -> None:
        self._uses_graphs = is_padded and supports_graphs(device)
        self._captured_steps: dict[tuple, CapturedStep | None] = {}

    def run_step(self, function: StepFunction, *inputs: torch.Tensor) -> torch.Tensor:
        """Return `function(*inputs)`. The result is valid until the next call."""
        if not self._uses_graphs:
            return function(*inputs)
        signature = tuple((values.shape, values.dtype) for values in inputs)
        if signature not in self._captured_steps:
            output, self._captured_steps[signature] = _run_and_capture(function, inputs)
            return output
        captured = self._captured_steps[signature]
        return captured.replay_graph(inputs) if captured else function(*inputs)


def _run_and_capture(
    function: StepFunction, inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor, CapturedStep | None]:
    """Run the step once, which is also the warm-up, and then capture it, which executes nothing."""
    static_inputs, stream = [values.clone() for values in inputs], get_capture_stream()
    captured = None
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        output = function(*static_inputs)
        # A plug-in that synchronizes with the host cannot be captured, and runs without a graph.
        with suppress(RuntimeError):
            captured = _capture_step(function, static_inputs)
    torch.cuda.current_stream().wait_stream(stream)
    return output, captured


def _capture_step(function: StepFunction, inputs: list[torch.Tensor]) -> CapturedStep:
    graph = torch.cuda.CUDAGraph()
    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        if gc.isenabled():  # collecting an older graph during a capture would invalidate it
            gc.disable()
            stack.callback(gc.enable)
        # A synchronization must raise before it reaches CUDA. If CUDA aborts the capture, PyTorch's
        # allocator and random generator stay in capture mode for the rest of the process.
        stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
        torch.cuda.set_sync_debug_mode("error")
        graph.capture_begin(capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        output = function(*inputs)
    return CapturedStep(graph, inputs, output)
