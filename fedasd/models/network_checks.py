"""A trial forward pass of a plug-in network, which finds mistakes that training would not raise."""

import re
from threading import get_ident

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from fedasd.errors import RequestRejectedError

TRIAL_ROW_COUNT = 5
# The autograd nodes that keep a probability a probability.
PASS_THROUGH_NODE = re.compile(
    "View|UnsafeView|Reshape|Squeeze|Unsqueeze|Select|Slice|Clone|Alias|ToCopy|Clamp"
)
PROBABILITY_NODE = re.compile("(Sigmoid|LogSigmoid|Softmax|Hardsigmoid)Backward")


def require_trainable_network(module: nn.Module, kind: str, width: int, output_count: int) -> None:
    """Raise unless `module` maps `width` features to raw scores, through its own layers only."""
    if reason := _find_defect(module, width, output_count):
        raise RequestRejectedError(f"model.kind: the network of {kind!r} {reason}")


def _find_defect(module: nn.Module, width: int, output_count: int) -> str | None:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        return "has no trainable parameter. Add a layer, or unfreeze one."
    scores, called_layers = _run_trial(module, width)
    member_ids = set(map(id, (*module.modules(), *module.parameters())))
    for layer in called_layers:
        is_trainable = any(
            parameter.requires_grad and id(parameter) not in member_ids
            for parameter in layer.parameters(recurse=False)
        )
        has_statistics = layer.training and any(True for _ in layer.buffers(recurse=False))
        if id(layer) not in member_ids and (is_trainable or has_statistics):
            return (
                f"calls a {type(layer).__name__} that is not one of its submodules, so all folds "
                "and clients would share it. Assign it to an attribute in `__init__`."
            )
    if not isinstance(scores, torch.Tensor) or scores.numel() != TRIAL_ROW_COUNT * output_count:
        actual = tuple(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        return (
            f"must return a tensor of shape ({TRIAL_ROW_COUNT}, {output_count}) for "
            f"{TRIAL_ROW_COUNT} rows; got {actual}. End it in nn.Linear(..., 1)."
        )
    node = scores.grad_fn
    while node and PASS_THROUGH_NODE.match(node.name()):
        node = node.next_functions[0][0]
    if node is None:
        return "returns scores without a gradient. Keep its last layer out of torch.no_grad."
    if match := PROBABILITY_NODE.match(node.name()):
        return (
            f"ends in {match[1]}, but must return raw scores (logits). Remove that last step: "
            "the loss and the predictions apply it."
        )
    if node.name().startswith("LogSoftmax") and output_count == 1:
        return "ends in LogSoftmax, which is constant for one output. Remove that last step."
    return None


def _run_trial(module: nn.Module, width: int) -> tuple[object, list[nn.Module]]:
    """Return the output in evaluation mode, and each module that this thread called for it."""
    called_layers, thread_id = [], get_ident()

    def record_call(layer: nn.Module, inputs: tuple) -> None:
        if get_ident() == thread_id:
            called_layers.append(layer)

    with register_module_forward_pre_hook(record_call), torch.enable_grad():
        return module.eval()(torch.randn(TRIAL_ROW_COUNT, width)), called_layers
