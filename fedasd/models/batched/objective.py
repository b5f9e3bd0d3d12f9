"""The training loss of one network: its family's, or a plug-in's `compute_loss`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from fedasd.errors import RequestRejectedError
from fedasd.families import Family
from fedasd.models import networks
from fedasd.plugins import call_hook
from fedasd.study import Model, Study


def compute_scores(module: nn.Module, features: torch.Tensor) -> torch.Tensor:
    """Return one model's scores (rows, outputs) for scaled `features` (rows, width)."""
    return module(features).reshape(len(features), -1)


@dataclass(frozen=True)
class TrainingLoss:
    """Each row's loss under one model. `ModelSlots.call_models` vectorizes it with the network."""

    family: Family
    model: Model
    hook: Callable[..., torch.Tensor] | None

    @classmethod
    def from_study(cls, study: Study) -> "TrainingLoss":
        """Return the loss of the network that `model.kind` names."""
        return cls(study.family, study.model, networks.get_hooks(study).get("compute_loss"))

    def compute_row_losses(
        self, module: nn.Module, features: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        """Return the losses (rows,) of scaled `features` and `targets` (rows, outputs)."""
        return self.compute_from_scores(module, compute_scores(module, features), targets)

    def compute_from_scores(
        self, module: nn.Module, scores: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        """Return the losses (rows,). A hook that returns their mean gives it to every row."""
        losses = self._compute_terms(module, scores, targets)
        return losses.sum(-1) if losses.dim() == 2 else losses.expand(len(scores))

    def returns_mean(self, module: nn.Module) -> bool:
        """Return whether the hook reduces a minibatch to one number, so that no row has its own."""
        if self.hook is None:
            return False
        targets = self.create_trial_targets(5, next(module.parameters()).device)
        return self._compute_terms(module, (targets / 2).requires_grad_(), targets).dim() == 0

    def create_trial_targets(self, row_count: int, device: torch.device) -> torch.Tensor:
        """Return targets (rows, outputs) that cycle through the classes, or through 0 and 1."""
        output_count = self.family.output_count
        indicators = torch.eye(max(output_count, 2), output_count, device=device)
        return indicators[torch.arange(row_count, device=device) % len(indicators)]

    def _compute_terms(
        self, module: nn.Module, scores: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        if self.hook is None:
            return self.family.compute_tensor_loss(scores, targets)
        losses = call_hook(self.hook, scores, targets, model=self.model, module=module)
        shape = tuple(losses.shape) if isinstance(losses, torch.Tensor) else type(losses).__name__
        if shape not in ((), tuple(scores.shape[:1]), tuple(scores.shape)):
            raise RequestRejectedError(
                f"model.kind: `compute_loss` of {self.model.kind!r} must return a tensor with each "
                f"row's loss, or their mean; got {shape} for scores of shape {tuple(scores.shape)}."
            )
        return losses
