"""Allocation of Ray actors: their resource requirements, placement and timeouts."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from fedasd.errors import FedasdError
from fedasd.study import Study

ACTORS_PER_GPU = 4  # each has its own CUDA context, which takes about 0.5 GB
WAIT_MESSAGE_DELAY_SECONDS = 10
FIRST_ACTOR_TIMEOUT_SECONDS = 600
REMAINING_ACTOR_TIMEOUT_SECONDS = 30

RayResources = dict[str, float]  # by Ray's resource names


@dataclass(frozen=True)
class ActorResources:
    """The resources that one actor reserves in addition to one core."""

    gpu_fraction: float = 0.0
    memory_bytes: int = 0

    @classmethod
    def from_studies(
        cls, studies: list[Study], cluster_resources: RayResources, memory_bytes: int = 0
    ) -> "ActorResources":
        """Reserve a GPU fraction only if the cluster has a GPU and a study would train on it."""
        devices = {study.model.device for study in studies if study.uses_torch}
        has_gpu = bool(cluster_resources.get("GPU"))
        if "cuda" in devices and not has_gpu:
            raise FedasdError("model.device is 'cuda', but Ray has no GPU. Set it to 'auto'.")
        uses_gpu = has_gpu and bool(devices - {"cpu"})
        return cls(1 / ACTORS_PER_GPU if uses_gpu else 0.0, memory_bytes)

    def count_actors(self, resources: RayResources) -> int:
        """Return the number of such actors that fit in `resources`."""
        amounts = {"CPU": 1, "GPU": self.gpu_fraction, "memory": self.memory_bytes}
        return min(
            int(resources.get(name, 0) / amount) for name, amount in amounts.items() if amount
        )

    def __str__(self) -> str:
        parts = ["1 core"]
        if self.gpu_fraction:
            parts.append(f"{self.gpu_fraction:g} of a GPU")
        if self.memory_bytes:
            parts.append(f"{self.memory_bytes / 1e9:.1f} GB")
        return " and ".join(parts)


def count_actor_slots(ray: Any, resources: ActorResources) -> int:
    """Return the idle cluster's actor capacity, counted by node since an actor cannot span two."""
    return sum(resources.count_actors(node["Resources"]) for node in ray.nodes() if node["Alive"])


def start_actors(
    ray: Any,
    actor_class: type,
    resources: ActorResources,
    max_count: int,
    is_optional: bool = False,
) -> list[Any]:
    """Start up to `max_count` actors in the free slots. Unless `is_optional`, wait for one."""
    free_slot_count = min(
        count_actor_slots(ray, resources), resources.count_actors(ray.available_resources())
    )
    remote_class = ray.remote(
        scheduling_strategy="SPREAD",
        num_cpus=1,
        num_gpus=resources.gpu_fraction,
        memory=resources.memory_bytes or None,
    )(actor_class)
    actors = [remote_class.remote() for _ in range(max(1, min(max_count, free_slot_count)))]
    actors_by_ref = {actor.is_ready.remote(): actor for actor in actors}
    refs, ready_actors = list(actors_by_ref), list[Any]()
    try:
        if not is_optional:
            _wait_for_first_actor(ray, refs, resources)
        done_refs, _ = ray.wait(
            refs, num_returns=len(refs), timeout=REMAINING_ACTOR_TIMEOUT_SECONDS
        )
        ready_actors = [actors_by_ref[ref] for ref in done_refs if _has_started(ray, ref)]
    finally:
        for actor in actors:
            if actor not in ready_actors:
                ray.kill(actor)
    if not (ready_actors or is_optional):
        raise FedasdError(
            "Ray could not start a worker. Install the same version of fedasd on every node."
        )
    return ready_actors


def _has_started(ray: Any, ready_ref: Any) -> bool:
    try:
        return ray.get(ready_ref)
    except ray.exceptions.RayError:
        return False


def _wait_for_first_actor(ray: Any, ready_refs: list[Any], resources: ActorResources) -> None:
    deadline = time.monotonic() + FIRST_ACTOR_TIMEOUT_SECONDS
    if ray.wait(ready_refs, timeout=WAIT_MESSAGE_DELAY_SECONDS)[0]:
        return
    available = ray.available_resources()
    print(
        f"Waiting for Ray to start a worker with {resources}: {available.get('CPU', 0):g} cores "
        f"and {available.get('GPU', 0):g} GPUs are free.",
        file=sys.stderr,
    )
    if not ray.wait(ready_refs, timeout=max(deadline - time.monotonic(), 0))[0]:
        alternative = " or set model.device = 'cpu'," if resources.gpu_fraction else ""
        raise FedasdError(
            f"Ray could not schedule a worker with {resources} within "
            f"{FIRST_ACTOR_TIMEOUT_SECONDS / 60:g} minutes. Free the cluster's resources,"
            f"{alternative} and run the same command to resume."
        )
