"""The deployed form of a study. The coordinator and the centres must derive it identically."""

from pathlib import Path
from typing import Any

from fedasd.errors import RequestRejectedError
from fedasd.plugins import Plugins
from fedasd.runs.study_loading import load_sweep
from fedasd.study import Study
from fedasd.study.files import Sweep


def load_deployed_sweep(
    study: str | Path, overrides: dict[str, Any], plugins: Plugins | None = None
) -> Sweep:
    """Load `study` with one client per centre and with `privacy.masking` forced on."""
    sweep = load_sweep(study, overrides | {"privacy.masking": True}, "sites", plugins=plugins)
    for point in sweep.points:
        require_deployable(point)
    return sweep


def require_deployable(study: Study) -> None:
    """Raise `RequestRejectedError` if `study` enables a simulation-only setting."""
    simulation_settings = {
        "federation.dropout": study.federation.dropout,
        "evaluation.by_round": study.evaluation.by_round,
    }
    for key, value in simulation_settings.items():
        if value:
            raise RequestRejectedError(f"{key} is for simulation only. Remove it to deploy.")


def get_shared_plugin_digests(*studies: Study) -> dict[str, str]:
    """Return the digests, by name, of the plug-ins that both the coordinator and the centres run.

    Reader plug-ins are excluded because only the centres run them.
    """
    return {
        name: digest
        for study in studies
        for name, digest in study.plugins.digests.items()
        if name in (study.analysis.kind, study.model.kind, study.training.method)
    }
