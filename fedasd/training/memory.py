"""An estimate of the memory that training needs, checked before training starts."""

import psutil

from fedasd import models
from fedasd.cohort import Layout
from fedasd.errors import RequestRejectedError
from fedasd.study import Study
from fedasd.training.strategies import get_strategy

MAX_MESSAGE_BYTES = 2**31  # protobuf's limit


def estimate_training_bytes(study: Study, layout: Layout, site_count: int = 1) -> int:
    """Estimate the memory for training `site_count` sites in one process, excluding their rows."""
    split_count = 1 + study.inner_fold_count
    model_count = study.candidate_count * split_count
    weight_count = models.build_learner(study, layout).weight_count
    # Bytes per weight: the query, the reply and the sum, and the site's gradient and moments.
    total_bytes = weight_count * (36 * model_count + 20)
    if study.training.method != "exact":
        strategy = get_strategy(study)
        # The server's state and its step, and each site's state from before and after a round.
        state_bytes = 32 * bool(strategy.server_state) + 8 * site_count * len(strategy.site_state)
        state_bytes += 8 * site_count * strategy.has_personal_model
        state_bytes += 32 * site_count * strategy.needs_updates  # as encoded, sent and decoded
        total_bytes += weight_count * model_count * state_bytes
    if study.augment.samples:
        from fedasd.models.gan.networks import count_parameters

        total_bytes += 20 * count_parameters(study.augment, layout.width)
        total_bytes += 16 * study.augment.samples * split_count * layout.width
    return total_bytes


def require_memory(study: Study, layout: Layout, site_count: int = 1) -> None:
    """Reject a study whose training would exceed the available memory or `MAX_MESSAGE_BYTES`."""
    if not study.uses_torch:
        return
    required_bytes = estimate_training_bytes(study, layout, site_count)
    available_bytes = psutil.virtual_memory().available
    model_count = study.candidate_count * (1 + study.inner_fold_count)
    message_bytes = 4 * models.build_learner(study, layout).weight_count * model_count
    if required_bytes > available_bytes or message_bytes >= MAX_MESSAGE_BYTES:
        raise RequestRejectedError(
            f"This study needs about {required_bytes / 1e9:.1f} GB of memory "
            f"({available_bytes / 1e9:.1f} GB available) and messages of "
            f"{message_bytes / 1e9:.1f} GB (limit {MAX_MESSAGE_BYTES / 1e9:.1f} GB). "
            "Lower model.scale, augment.scale or augment.samples."
        )
