"""The sites' side of federated averaging: local training, a strategy's hook, and its state."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedasd.arrays import Array, convert_like, convert_to_numpy, get_namespace
from fedasd.errors import RequestRejectedError
from fedasd.models import Learner
from fedasd.models.batch import ModelBatch
from fedasd.models.local_update import DescentOptions, LocalUpdate
from fedasd.models.rows import FeatureRows
from fedasd.storage import Arrays
from fedasd.study import Study
from fedasd.training.site_weights import SiteStateStore, SiteWeights
from fedasd.training.strategies import PERSONAL_STATE, SiteRound, Strategy, get_strategy


@dataclass(frozen=True)
class LocalRound:
    """The inputs of `Learner.train_locally` for a stack of sites."""

    study: Study
    learner: Learner
    rows: FeatureRows
    sample_weight: np.ndarray  # (sites, models, rows)
    batch: ModelBatch
    descent: DescentOptions

    @cached_property
    def _strategy(self) -> Strategy:
        return get_strategy(self.study)

    def run_round(
        self,
        round_number: int,
        server_state: Sequence[Array],
        stores: Sequence[SiteStateStore],
        weight_stores: Sequence[SiteStateStore] = (),
    ) -> LocalUpdate:
        """Train at each site, through the strategy's `train` hook if any, and return the updates.

        `server_state` has one array for each name in `Strategy.shared_state`. `weight_stores` hold
        the sites' own weights, if `Strategy.keeps_site_weights`.
        """
        strategy = self._strategy
        if not strategy.keeps_site_weights:
            return self._run_hook(round_number, server_state, stores)
        weights = self.learner.move_to_device(self.batch.weights)
        site_weights = SiteWeights(
            weights, strategy.get_site_mask(self.learner), weight_stores, round_number
        )
        if strategy.has_personal_model:
            update = self._run_hook(round_number, server_state, stores, site_weights.values)
        else:
            site_round = replace(self, batch=self.batch.replace_weights(site_weights.values))
            update = site_round._run_hook(round_number, server_state, stores)
            site_weights.values += update.change
            update.change[..., site_weights.columns] = 0
            if round_number == self.study.training.rounds:  # their mean completes the saved model
                update.change[..., site_weights.columns] = (site_weights.values - weights)[
                    ..., site_weights.columns
                ]
        site_weights.save_weights()
        return update

    def _run_hook(
        self,
        round_number: int,
        server_state: Sequence[Array],
        stores: Sequence[SiteStateStore],
        personal_weights: Array | None = None,
    ) -> LocalUpdate:
        """Return the updates. The hook's personal models are written to `personal_weights`."""
        strategy, parameters = self._strategy, np.s_[..., : self.learner.parameter_count]
        if strategy.train is None:
            return self._train_sites(self.batch.weights, self.descent)
        weights = self._merge_sites(self.batch.weights[parameters])
        full_update: LocalUpdate | None = None  # with the running statistics, which no hook sees

        def run_descent(
            proximal: float = 0.0, correction: Array | None = None, start: Array | None = None
        ) -> LocalUpdate:
            nonlocal full_update
            if correction is not None:
                correction = self._split_parameters(correction, "correction")
            options = replace(self.descent, proximal=proximal, correction=correction)
            if start is None:
                full_update = self._train_sites(self.batch.weights, options)
            else:
                round_weights = self._broadcast_to_sites(self.batch.weights)
                start_weights = round_weights * 1
                start_weights[parameters] = self._split_parameters(start, "start")
                full_update = self._train_near_round_weights(start_weights, options)
                full_update.change[...] += start_weights - round_weights
            gradient = full_update.mean_gradient
            return LocalUpdate(
                self._merge_sites(full_update.change[parameters]),
                full_update.loss.ravel(),
                full_update.steps.ravel(),
                None if gradient is None else self._merge_sites(gradient),
            )

        def train_personal_model(proximal: float = 0.0) -> None:
            if personal_weights is None:
                raise self._build_hook_error("needs PERSONAL_MODEL = True in its file.")
            personal_weights[parameters] = self._split_parameters(state[PERSONAL_STATE], "state")
            options = replace(self.descent, proximal=proximal)
            personal_weights[...] += self._train_near_round_weights(
                personal_weights, options
            ).change
            state[PERSONAL_STATE] = self._merge_sites(personal_weights[parameters]) * 1

        state_names = strategy.site_state
        initial = self._load_states(round_number, stores, len(state_names), weights)
        # Multiplying by 1 copies both an array and a tensor, so the hook cannot modify `initial`.
        state = {name: values * 1 for name, values in zip(state_names, initial, strict=True)}
        if personal_weights is not None:
            state[PERSONAL_STATE] = self._merge_sites(personal_weights[parameters]) * 1
        shared = dict(zip(strategy.shared_state, map(self._merge_sites, server_state), strict=True))
        site = SiteRound(
            round_number,
            self.study.training,
            weights,
            shared,
            state,
            run_descent,
            train_personal_model,
            self.learner.split_weights,
        )
        result = strategy.train(site)
        if not isinstance(result, LocalUpdate) or full_update is None:
            raise self._build_hook_error("must return an update from `site.descend`.")
        self._validate_result(result, strategy, tuple(weights.shape))
        if personal_weights is not None:
            personal_weights[parameters] = self._split_parameters(state[PERSONAL_STATE], "state")
        if state_names:
            self._save_states(round_number, stores, initial, state)
        change, extra = full_update.change, None
        change[parameters] = self._split_sites(convert_like(result.change, change))
        if result.extra is not None:
            extra = self._split_sites(convert_like(result.extra, change))
        loss = self._split_sites(convert_to_numpy(result.loss))
        return replace(full_update, change=change, loss=loss, extra=extra)

    def _validate_result(
        self, result: LocalUpdate, strategy: Strategy, weight_shape: tuple[int, ...]
    ) -> None:
        """Check the arrays, or nested lists, that the `train` hook returned for `weight_shape`."""
        expected_shapes = {"change": weight_shape, "loss": weight_shape[:1]}
        if result.extra is not None:
            if not strategy.sends_extra:
                raise self._build_hook_error("returns `extra`. Set SENDS_EXTRA = True in its file.")
            expected_shapes["extra"] = weight_shape[0], *np.shape(result.extra)[1:]
        for name, expected_shape in expected_shapes.items():
            if (shape := tuple(np.shape(getattr(result, name)))) != expected_shape:
                raise self._build_hook_error(
                    f"must return `{name}` with shape {expected_shape}; got {shape}."
                )

    def _build_hook_error(self, reason: str) -> RequestRejectedError:
        method = self.study.training.method
        return RequestRejectedError(f"training.method: `train` of {method!r} {reason}")

    @property
    def _site_slices(self) -> list[slice]:
        site_count, model_count = self.sample_weight.shape[:2]
        return [slice(i * model_count, (i + 1) * model_count) for i in range(site_count)]

    def _load_states(
        self, round_number: int, stores: Sequence[SiteStateStore], name_count: int, weights: Array
    ) -> Array:
        """Return the sites' states (names, sites * models, parameters). A new state is zero."""
        shape, xp = (name_count, *weights.shape), get_namespace(weights)
        states = xp.zeros(shape, dtype=weights.dtype, device=weights.device)
        for store, site_slice in zip(stores, self._site_slices, strict=True):
            if name_count and (saved := store.load_state(round_number)) is not None:
                states[:, site_slice] = convert_like(saved, states)
        return states

    def _save_states(
        self, round_number: int, stores: Sequence[SiteStateStore], initial: Array, state: Arrays
    ) -> None:
        xp, names = get_namespace(initial), self._strategy.site_state
        final = xp.stack([xp.asarray(state[name], dtype=initial.dtype) for name in names])
        for store, site_slice in zip(stores, self._site_slices, strict=True):
            store.save_state(round_number, initial[:, site_slice], final[:, site_slice])

    def _broadcast_to_sites(self, values: Array) -> Array:
        """Return `values` as (sites, models, size) on the learner's device."""
        values = self.learner.move_to_device(values)
        shape = *self.sample_weight.shape[:2], values.shape[-1]
        return (
            values if values.shape == shape else get_namespace(values).broadcast_to(values, shape)
        )

    def _merge_sites(self, values: Array) -> Array:
        """Return `values` as a hook's (sites * models, parameters). A plug-in's are in numpy."""
        values = self._broadcast_to_sites(values).reshape(-1, values.shape[-1])
        return values if self._strategy.is_built_in else convert_to_numpy(values)

    def _split_sites(self, values: Array) -> Array:
        return values.reshape(*self.sample_weight.shape[:2], *values.shape[1:])

    def _split_parameters(self, values: Array, name: str) -> Array:
        """Return a hook's array `name` as (sites, models, parameters) on the learner's device."""
        shape = self.sample_weight[..., 0].size, self.learner.parameter_count
        try:
            np.broadcast_to(np.broadcast_to(0, np.shape(values)), shape)
        except ValueError:
            reason = f"must give `{name}` the shape {shape}; got {tuple(np.shape(values))}."
            raise self._build_hook_error(reason) from None
        values = self.learner.move_to_device(values)
        return self._split_sites(get_namespace(values).broadcast_to(values, shape))

    def _train_near_round_weights(self, weights: Array, descent: DescentOptions) -> LocalUpdate:
        """Train from `weights`, with any proximal term centred on the round's weights."""
        anchor = self.batch.weights[..., : self.learner.parameter_count]
        return self._train_sites(weights, replace(descent, anchor=anchor))

    def _train_sites(self, weights: Array, descent: DescentOptions) -> LocalUpdate:
        batch = self.batch.replace_weights(weights)
        return self.learner.train_locally(self.rows, self.sample_weight, batch, descent)
