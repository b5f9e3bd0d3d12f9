"""SGD, Adam and a plug-in's optimizer on the stacked parameters of `ModelSlots`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from torch.optim.adam import adam

from fedasd.errors import RequestRejectedError
from fedasd.models.batched.slots import ModelSlots
from fedasd.plugins import call_hook
from fedasd.study import Model, Training

ADAM_OPTIONS = {
    "fused": True,
    "amsgrad": False,
    "beta2": 0.999,
    "eps": 1e-8,
    "weight_decay": 0.0,
    "maximize": False,
}


class Optimizer:
    """Updates the parameters by SGD or Adam.

    It calls PyTorch's functional Adam, since the classes of `torch.optim` take 0.6 s to load.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        rate: float,
        kind: str = "adam",
        beta1: float = 0.9,
    ) -> None:
        self._parameters, self._rate, self._beta1 = parameters, rate, beta1
        self.weights = [parameter.detach() for parameter in parameters]
        self._step_counts = torch.zeros(len(self.weights), device=self.weights[0].device)
        self._moments = [
            [torch.zeros_like(weights) for weights in self.weights]
            for _ in range(2 if kind == "adam" else 0)
        ]
        self.state = [self._step_counts, *(tensor for moment in self._moments for tensor in moment)]
        self._adam_state = (*self._moments, [], list(self._step_counts))

    def reset_state(self) -> None:
        """Zero the moments in place, which keeps a captured graph valid and maps no new pages."""
        torch._foreach_zero_(self.state)

    def compute_gradients(self, loss: torch.Tensor) -> list[torch.Tensor]:
        """Return the gradient of each parameter."""
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        # The fused step reads raw memory, so each gradient needs the layout of its weights.
        return [gradient.contiguous() for gradient in gradients]

    def apply_gradients(self, gradients: list[torch.Tensor]) -> None:
        """Take one step. A graph can capture this."""
        if self._moments:
            options = ADAM_OPTIONS | {"beta1": self._beta1, "lr": self._rate}
            adam(self.weights, gradients, *self._adam_state, **options)  # type: ignore[arg-type]
        else:
            torch._foreach_add_(self.weights, gradients, alpha=-self._rate)

    def finish_step(self, active_slot_count: int) -> None:
        """Do the part of a step that no graph can capture, for the leading slots."""

    def minimize_loss(self, loss: torch.Tensor) -> None:
        """Take one step along the gradient of `loss`."""
        self.apply_gradients(self.compute_gradients(loss))


@dataclass(frozen=True)
class OptimizerHook:
    """A plug-in's `build_optimizer`, with the settings that it can read."""

    function: Callable[..., object]
    training: Training
    model: Model

    def build_optimizer(self, parameters: dict[str, nn.Parameter]) -> "torch.optim.Optimizer":
        """Return the plug-in's optimizer for one model's `parameters`."""
        pairs = list(parameters.items())
        optimizer = call_hook(self.function, pairs, training=self.training, model=self.model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            problem = f"got {type(optimizer).__name__}"
        elif isinstance(optimizer, torch.optim.LBFGS):
            problem = "LBFGS requires one"
        elif {id(p) for group in optimizer.param_groups for p in group["params"]} - set(
            map(id, parameters.values())
        ):
            problem = "it holds other tensors"
        else:
            return optimizer
        raise RequestRejectedError(
            f"model.kind: `build_optimizer` of {self.model.kind!r} must return a torch.optim "
            f"optimizer of the `parameters` argument that steps without a closure; {problem}."
        )


class PluginOptimizer(Optimizer):
    """One instance of a plug-in's optimizer for each slot, on views of the stacked parameters.

    Separate instances are also correct for a rule that is not elementwise, such as Adafactor. The
    slots still share the forward and backward pass, and its graph.
    """

    def __init__(self, slots: ModelSlots, hook: OptimizerHook) -> None:
        super().__init__(list(slots.parameters.values()), 0.0, "sgd")
        self._hook, self._names = hook, [name.partition(".")[2] for name in slots.parameters]
        self._gradients = [torch.zeros_like(weights) for weights in self.weights]
        # For each slot, the weights and the gradient of each parameter.
        pairs = list(zip(self.weights, self._gradients, strict=True))
        self._slot_views = [
            [(weights[slot], gradient[slot]) for weights, gradient in pairs]
            if slots.count > 1
            else pairs
            for slot in range(slots.count)
        ]
        self._instances: dict[int, tuple[torch.optim.Optimizer, list[nn.Parameter]]] = {}

    def reset_state(self) -> None:
        self._instances.clear()

    def apply_gradients(self, gradients: list[torch.Tensor]) -> None:
        torch._foreach_copy_(self._gradients, gradients)

    def finish_step(self, active_slot_count: int) -> None:
        for slot, views in enumerate(self._slot_views[:active_slot_count]):
            if slot not in self._instances:
                named = dict(zip(self._names, (nn.Parameter(w) for w, _ in views), strict=True))
                self._instances[slot] = self._hook.build_optimizer(named), list(named.values())
            optimizer, parameters = self._instances[slot]
            for parameter, (_, gradient) in zip(parameters, views, strict=True):
                parameter.grad = gradient
            optimizer.step()
            for parameter, (weights, _) in zip(parameters, views, strict=True):
                if parameter.data_ptr() != weights.data_ptr():  # the step assigned to `.data`
                    parameter.data = weights.copy_(parameter.detach())
