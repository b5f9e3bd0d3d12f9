"""The built-in strategies. Each module's name is a value of `training.method`.

A module, like a plug-in, defines:

- `aggregate(server)`, which takes a `ServerRound` and returns the step to add to the weights;
- optionally `train(site)`, which takes a `SiteRound` and returns the site's `LocalUpdate`;
- `SERVER_STATE` and `SITE_STATE`, the names of the arrays that each side keeps between rounds;
- `SENDS_EXTRA`, if updates have an `extra` array, to which each centre must consent;
- `NEEDS_UPDATES`, if `aggregate` reads each client's update, which only a simulation provides;
- `select_local_weights(weights)` or `PERSONAL_MODEL`, if each site keeps weights of its own;
- optionally `compute_rate_factor(training)`, which scales the learning rate that a linear model
  derives from the data's curvature.

A plug-in may instead define `build_strategy`, which returns a stock Flower strategy.

Every array is shaped (models, parameters), with one row for each fold and candidate penalty. State
is initialised to zero, and a hook may modify it in place or replace it.

A plug-in receives numpy arrays. On a GPU the built-in hooks receive tensors, to avoid transfers.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Protocol

import numpy as np

from fedasd.errors import RequestRejectedError, format_suggestion
from fedasd.models import Learner
from fedasd.models.local_update import LocalUpdate
from fedasd.plugins import STRATEGY_HOOKS, PluginRole, call_hook
from fedasd.storage import Arrays
from fedasd.study import Study, Training

if TYPE_CHECKING:
    from fedasd.training.flower_adapter import FlowerAdapter

STRATEGY_ROLE = PluginRole.from_package(
    "training.method", "aggregate", __name__, __path__, STRATEGY_HOOKS, "build_strategy"
)
PERSONAL_STATE = "personal"  # the personal model's parameters, in `SiteRound.state`
HOOK_MISNOMERS = {
    "select_local_weights": "local_?(weight|param|layer)|keep_?local",
    "train": "^(fit|train_.*|.*_train|client_update|local_update)$",
    "build_strategy": "strategy",
    "compute_rate_factor": "rate_factor",
    "NEEDS_UPDATES": "_updates?$",
    "PERSONAL_MODEL": "^personal",
    "SERVER_STATE": "server_state",
    "SITE_STATE": "(site|client)_state",
    "SENDS_EXTRA": "_extra$",
}

# Takes an array (..., parameters), and returns a view (..., *shape) for each parameter's name.
SplitFunction = Callable[[np.ndarray], Arrays]


class DescendFunction(Protocol):
    """Local training under the study's `training` settings."""

    def __call__(
        self,
        proximal: float = 0.0,
        correction: np.ndarray | None = None,
        start: np.ndarray | None = None,
    ) -> LocalUpdate:
        """Train from `start`, or else the round's weights, adding `correction` to each gradient.

        The proximal term of weight `proximal`, and the returned change, are always relative to the
        round's weights.
        """


@dataclass(frozen=True)
class SiteRound:
    """The argument of a strategy's `train` hook."""

    number: int  # the round number, from 1
    training: Training
    weights: np.ndarray
    server_state: Arrays  # read-only
    state: Arrays
    descend: DescendFunction
    train_personal_model: Callable[..., None]  # takes `proximal`, and updates the state "personal"
    split_by_name: SplitFunction


@dataclass(frozen=True)
class ServerRound:
    """The argument of a strategy's `aggregate` hook.

    Only a strategy with `NEEDS_UPDATES` gets more than weighted means. Its arrays also cover the
    running statistics, which one client could otherwise corrupt.
    """

    number: int  # the round number, from 1
    training: Training
    weights: np.ndarray
    change: np.ndarray
    extra: np.ndarray | None  # None unless the sites' updates have `extra`
    participation: np.ndarray  # (models, 1): the participating sites' fraction of the total weight
    state: Arrays
    split_by_name: SplitFunction
    updates: np.ndarray | None = None  # (clients, models, weights): each sampled client's change
    client_weights: np.ndarray | None = None  # (clients, models): in the mean; 0 without rows
    client_losses: np.ndarray | None = None  # (clients, models): the mean over the first epoch

    @property
    def client_counts(self) -> np.ndarray:
        """The number (models,) of `updates` from clients that have training rows."""
        assert self.client_weights is not None, "set NEEDS_UPDATES = True"
        return np.count_nonzero(self.client_weights, axis=0)


@dataclass(frozen=True)
class Strategy:
    """The hooks and declarations of a strategy module or plug-in."""

    aggregate: Callable[[ServerRound], np.ndarray]
    train: Callable[[SiteRound], LocalUpdate] | None
    compute_rate_factor: Callable[[Training], float]
    server_state: tuple[str, ...]
    site_state: tuple[str, ...]
    sends_extra: bool
    is_built_in: bool  # if so, its hooks also accept tensors, and several sites' models at once
    needs_updates: bool
    select_local_weights: Callable[..., Iterable[str]] | None
    has_personal_model: bool
    flower_adapter: "FlowerAdapter | None"
    training: Training

    @property
    def keeps_site_weights(self) -> bool:
        """Whether each site has weights of its own, with which its rows are scored."""
        return self.has_personal_model or self.select_local_weights is not None

    def get_site_mask(self, learner: Learner) -> np.ndarray:
        """Return a mask (weight_count,) of the weights of which each site has its own values."""
        return self.get_local_mask(learner) | self.has_personal_model

    def get_local_mask(self, learner: Learner) -> np.ndarray:
        """Return a mask (weight_count,) of the weights that the rounds do not aggregate."""
        mask = np.zeros(learner.weight_count, bool)
        if self.select_local_weights is None:
            return mask
        views, specs = learner.split_weights(mask), learner.weight_specs
        names = list(call_hook(self.select_local_weights, specs, training=self.training) or ())
        invalid_names = [name for name in names if not isinstance(name, str) or name not in views]
        if invalid_names or not names:
            actual = repr(invalid_names[0]) if names else "none"
            hint = format_suggestion(actual, views)
            raise RequestRejectedError(
                f"training.method: `select_local_weights` of {self.training.method!r} must return "
                f"names among {', '.join(views):.300}; got {actual}.{hint}"
            )
        for name in names:
            views[name][...] = True
        return mask

    @property
    def shared_state(self) -> tuple[str, ...]:
        """The server state that is sent to the sites: none, unless a `train` hook can read it."""
        return self.server_state if self.train else ()


def get_strategy(study: Study) -> Strategy:
    """Return the built-in strategy or plug-in that `training.method` names."""
    method = study.training.method
    members = study.plugins.find_members(STRATEGY_ROLE, method, extra_names=["exact"])
    adapter = None
    if "build_strategy" in members:
        from fedasd.training.flower_adapter import FlowerAdapter

        adapter = FlowerAdapter(members["build_strategy"], study.seed)
    return Strategy(
        aggregate=adapter.aggregate if adapter else members["aggregate"],
        train=members.get("train", adapter.train if adapter else None),
        compute_rate_factor=members.get("compute_rate_factor", lambda training: 1.0),
        server_state=tuple(members.get("SERVER_STATE", ())),
        site_state=tuple(members.get("SITE_STATE", ())),
        sends_extra=bool(members.get("SENDS_EXTRA")),
        is_built_in=method in STRATEGY_ROLE.built_in or bool(adapter and "train" not in members),
        needs_updates=bool(adapter or members.get("NEEDS_UPDATES")),
        select_local_weights=members.get("select_local_weights"),
        has_personal_model=bool(members.get("PERSONAL_MODEL")),
        flower_adapter=adapter,
        training=study.training,
    )


def require_usable_strategy(study: Study) -> None:
    """Reject an unknown strategy, a hook without effect, and settings that it cannot follow."""
    strategy, method, plugins = get_strategy(study), study.training.method, study.plugins
    plugins.require_valid_hook_names(STRATEGY_ROLE, method, HOOK_MISNOMERS)
    conflicts = [
        (
            strategy.needs_updates and study.privacy.masking,
            "needs each client's update. Real centres mask theirs, so that the coordinator sees "
            "only the sum, because one update can expose that centre's people. Simulate it with "
            "`fedasd run` and without privacy.masking, or choose a method that averages.",
        ),
        (
            strategy.flower_adapter and plugins.has_hook(method, "aggregate"),
            "defines `build_strategy`, so its `aggregate` has no effect. Remove one.",
        ),
        (
            strategy.has_personal_model and strategy.select_local_weights,
            "defines both PERSONAL_MODEL and `select_local_weights`. Remove one.",
        ),
        (
            (strategy.has_personal_model or strategy.site_state) and not strategy.train,
            "has no `train` hook, so PERSONAL_MODEL or SITE_STATE has no effect. Define it.",
        ),
        (
            strategy.keeps_site_weights and study.evaluation.by_round,
            "scores each site with weights that stay there, so evaluation.by_round cannot follow "
            "it. Remove evaluation.by_round, or sweep training.rounds.",
        ),
    ]
    if reason := next((reason for is_conflict, reason in conflicts if is_conflict), None):
        raise RequestRejectedError(f"training.method={method!r} {reason}")
    if strategy.flower_adapter:
        strategy.flower_adapter.create_instance(study.training)


def get_strategy_title(method: str) -> str:
    """Return the display name of `method`, without requiring its plug-in to be loaded."""
    if method not in STRATEGY_ROLE.built_in:
        return f"the plug-in strategy {method!r}"
    return import_module(STRATEGY_ROLE.built_in[method]).TITLE
