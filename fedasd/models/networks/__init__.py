"""The built-in networks. Each module's name is a value of `model.kind`.

Each defines `build(model, layout)`, which returns a module from (rows, layout.width) to (rows, 1).
A plug-in may also define `compute_loss` and `build_optimizer`.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.plugins import MODEL_HOOKS, PluginRole
from fedasd.study import Model, Study

if TYPE_CHECKING:
    from torch import nn

NETWORK_ROLE = PluginRole.from_package("model.kind", "build", __name__, __path__, MODEL_HOOKS)
HOOK_MISNOMERS = {
    "compute_loss": "loss(_fn)?|criterion|objective",
    "build_optimizer": "optimi[sz]er|scheduler",
}
MIN_LAYER_WIDTH = 16


def get_hooks(study: Study) -> dict[str, Callable[..., Any]]:
    """Return `build` and any other hooks of the network that `model.kind` names."""
    members = study.plugins.find_members(NETWORK_ROLE, study.model.kind, extra_names=["logistic"])
    return {name: members[name] for name in ("build", *MODEL_HOOKS) if name in members}


def require_effective_hooks(study: Study) -> None:
    """Reject an unknown network, and a hook that is misnamed or belongs to no network."""
    if study.is_network:
        get_hooks(study)
    if not study.is_validation:  # which trains nothing
        study.plugins.require_valid_hook_names(NETWORK_ROLE, study.model.kind, HOOK_MISNOMERS)


def require_no_optimizer_hook(study: Study) -> None:
    """Reject `build_optimizer`, for the solver of a private study."""
    if study.plugins.has_hook(study.model.kind, "build_optimizer"):
        raise RequestRejectedError(
            f"model.kind: `build_optimizer` of {study.model.kind!r} has no effect in a private "
            "study, where the coordinator takes each step. Remove it, and set privacy.rate."
        )


def _copy_plugin_network(module: object, kind: str) -> "nn.Module":
    """Return a copy, so that no layer that exists outside `build` is shared or overwritten."""
    from torch import nn

    if not isinstance(module, nn.Module):
        raise RequestRejectedError(
            f"model.kind: `build` of {kind!r} must return an nn.Module; got "
            f"{type(module).__name__}."
        )
    return deepcopy(module).cpu().float()


def build_network(study: Study, layout: Layout) -> "nn.Module":
    """Return a new instance of the study's network for features of `layout`."""
    from fedasd.models.heads import MixedInputNetwork, replace_output_layer

    is_mixed, output_count = layout.form == "mixed", study.family.output_count
    module = get_hooks(study)["build"](study.model, layout.imaging_layout if is_mixed else layout)
    if study.model.kind not in NETWORK_ROLE.built_in:
        module = _copy_plugin_network(module, study.model.kind)
    if output_count != 1:
        module = replace_output_layer(module, output_count)
    return MixedInputNetwork(module, layout.table_width, output_count) if is_mixed else module


def require_form(model: Model, layout: Layout, form: str) -> None:
    """Raise `RequestRejectedError` unless `layout.form` is the `form` that the network supports."""
    if layout.form != form:
        raise RequestRejectedError(
            f"model.kind {model.kind!r} needs {form} data; got {layout.form} data. "
            "Set model.kind to 'logistic' or 'mlp'."
        )


def scale_widths(widths: tuple[int, ...], scale: float) -> list[int]:
    """Return the layer `widths` times `scale`, without reducing any below `MIN_LAYER_WIDTH`."""
    return [max(round(width * scale), min(width, MIN_LAYER_WIDTH)) for width in widths]
