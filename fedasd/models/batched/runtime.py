"""The device objects of one network: its module, slots, optimizers and graphs."""

import gc
from collections.abc import Callable
from functools import cached_property
from threading import local
from typing import Any, TypeVar

from fedasd.cohort import Layout
from fedasd.models import devices, networks
from fedasd.models.batched.chunks import MIN_ROW_CAPACITY
from fedasd.models.batched.local_training import LocalTrainer, StepSettings
from fedasd.models.batched.objective import TrainingLoss
from fedasd.models.batched.per_row import PerRowFunction
from fedasd.models.batched.scoring import Scorer
from fedasd.models.batched.slots import BoundModule, ModelSlots
from fedasd.models.batched.vectorization import build_slots
from fedasd.models.frozen_layers import FROZEN_WEIGHTS_SEED, compute_frozen_checksum
from fedasd.study import Study

Runtime = TypeVar("Runtime")


class _ThreadState(local):
    """One thread's latest runtime of each type, with the key that it was built for."""

    def __init__(self) -> None:
        self.runtimes: dict[type, tuple[object, Any]] = {}


_thread_state = _ThreadState()


class NetworkRuntime:
    """Builds each object on first use. It holds no site's data between calls."""

    def __init__(self, study: Study, layout: Layout) -> None:
        self.device = devices.select_device(study.model.device)
        with devices.seed_global_generator(FROZEN_WEIGHTS_SEED):
            network = networks.build_network(study, layout)
        self.frozen_checksum = compute_frozen_checksum(network)
        self.module = BoundModule(network, self.device)
        self._sizes = layout.width, study.family.output_count
        self.loss = TrainingLoss.from_study(study)
        self._slots: dict[int, ModelSlots] = {}
        self._trainers: dict[tuple[ModelSlots, bool], LocalTrainer] = {}

    def get_slots(self, row_capacity: int) -> ModelSlots:
        """Return the slots for minibatches of up to `row_capacity` rows."""
        if row_capacity not in self._slots:
            slots = build_slots(self.module, self.loss, row_capacity, self._sizes[0])
            self._slots[row_capacity] = slots or self._single_slot
        return self._slots[row_capacity]

    def get_trainer(self, slots: ModelSlots, settings: StepSettings) -> LocalTrainer:
        """Return the trainer of `slots`, replacing one that has other `settings`."""
        key = slots, bool(settings.proximal)  # Ditto alternates between the two in each round
        if key not in self._trainers or self._trainers[key].settings != settings:
            self._trainers.pop(key, None)  # freed before the next is built
            self._trainers[key] = LocalTrainer(slots, settings)
        return self._trainers[key]

    @cached_property
    def scorer(self) -> Scorer:
        """The scorer for batches of rows."""
        return Scorer(self.get_slots(MIN_ROW_CAPACITY))

    @cached_property
    def row_score_function(self) -> PerRowFunction:
        """The per-row score function of a private study."""
        return PerRowFunction(self.module, *self._sizes)

    @cached_property
    def row_gradient_function(self) -> PerRowFunction:
        """The per-row gradient function of a private study."""
        return PerRowFunction(self.module, *self._sizes, self.loss)

    @cached_property
    def _single_slot(self) -> ModelSlots:
        return ModelSlots(self.module)


def get_runtime(study: Study, layout: Layout) -> NetworkRuntime:
    """Return this thread's runtime. All sites share it, so that memory does not grow with them."""
    device = devices.select_device(study.model.device)
    key = study.model, layout, study.family, study.plugins.load_ids, device
    return get_cached_runtime(NetworkRuntime, key, lambda: NetworkRuntime(study, layout))


def get_cached_runtime(
    runtime_type: type[Runtime], key: object, build_runtime: Callable[[], Runtime]
) -> Runtime:
    """Return this thread's instance of `runtime_type`, rebuilding it if `key` has changed."""
    runtimes = _thread_state.runtimes
    if runtime_type not in runtimes or runtimes[runtime_type][0] != key:
        release_runtime(runtime_type)
        runtimes[runtime_type] = key, build_runtime()
    return runtimes[runtime_type][1]


def release_runtime(runtime_type: type | None = None) -> None:
    """Free this thread's instance of `runtime_type`, or by default all its runtimes."""
    runtimes = _thread_state.runtimes
    released_types = [cached for cached in runtimes if runtime_type in (None, cached)]
    for released_type in released_types:
        del runtimes[released_type]
    if released_types:  # a layer that `bind_layers` has patched is in a reference cycle
        gc.collect()
