"""The lookup of a saved model's site effects, and the checks of a new site's reference."""

from pathlib import Path

import numpy as np

from fedasd.analyses.fitted_model import SiteEffectModel
from fedasd.cohort import Cohort, count_distinct
from fedasd.data.diagnostics import format_list
from fedasd.data.folds import list_present_sites
from fedasd.errors import FedasdError
from fedasd.models.adjustment import (
    MIN_NEW_SITE_ROW_COUNT,
    UNNAMED_SITE,
    SiteEffects,
    format_reference_name,
)
from fedasd.runs.model_file import SavedModel
from fedasd.runs.study_loading import MODEL_SUFFIX
from fedasd.study.seeds import normalize_site_name

MAX_LISTED_SITE_COUNT = 20


def select_site_effects(model: SavedModel, cohort: Cohort, source_name: str | None) -> SiteEffects:
    """Return the model's stored effects for each site of `cohort`, if it has site effects.

    `source_name` is the name of the data's only source. It names the site where no column does, and
    at a real centre, which is one site whatever its columns say.
    """
    if model.build_site_effect_model() is None:
        return {}
    site_effects = {}
    for name in list_present_sites(cohort):
        candidates = [source_name, name] if name == UNNAMED_SITE else [name, source_name]
        keys = (normalize_site_name(candidate) for candidate in candidates if candidate)
        if (key := next((key for key in keys if key in model.site_effects), None)) is None:
            remedy = "give the site column or SITE=PATH"
            raise _make_unknown_site_error(model, None if name == UNNAMED_SITE else name, remedy)
        site_effects[name] = model.site_effects[key]
    return site_effects


def find_site_effects(model: SavedModel, site: str | None) -> np.ndarray | None:
    """Return the ComBat effects of `site`, or None for a model without ComBat."""
    if (method := model.study.data.adjust) != "combat":
        if site is not None:
            raise FedasdError(
                f"site={site!r} has no effect with data.adjust={method!r}. Remove it."
            )
        return None
    if (
        effects := model.site_effects.get(
            normalize_site_name(UNNAMED_SITE if site is None else str(site))
        )
    ) is None:
        raise _make_unknown_site_error(model, site, "pass `site`")
    return effects


def _make_unknown_site_error(model: SavedModel, name: str | None, remedy: str) -> FedasdError:
    """Build the error for the site `name`, or None if unnamed, that `model` has no effects for."""
    problem = f"has none for the site {name!r}" if name else "no site is named"
    stored_names = format_list(model.site_effects, MAX_LISTED_SITE_COUNT)
    hint = f" For one of its own sites ({stored_names}), {remedy}."
    return FedasdError(
        f"The model needs each site's shift and scale, and {problem}. Fit a new site once on a "
        "reference sample, with `fedasd harmonize MODEL REFERENCE --out NEW.safetensors` or "
        f"model.harmonize(reference, out), and use that model.{hint if stored_names else ''}"
    )


def select_reference_rows(site_model: SiteEffectModel, cohort: Cohort) -> Cohort:
    """Return the rows of `cohort` that `site_model` fits on. Raise if a site has too few."""
    reference = site_model.select_reference(cohort)
    for site in np.unique(cohort.sites) if len(cohort) else [0]:
        person_count = count_distinct(reference.groups[reference.sites == site])
        if person_count < MIN_NEW_SITE_ROW_COUNT:
            raise FedasdError(
                f"{format_reference_name(cohort.site_names[site])} has {person_count} usable "
                f"people; a site's shift and scale need at least {MIN_NEW_SITE_ROW_COUNT}. Add "
                f"people from that site{', who are controls' * (len(reference) < len(cohort))}."
            )
    return reference


def require_new_model_path(path: Path) -> Path:
    """Return `path`, or raise if it exists or lacks the suffix of a model file."""
    if path.suffix != MODEL_SUFFIX or path.exists():
        raise FedasdError(f"{path}: expected the name of a new {MODEL_SUFFIX} file as --out.")
    return path
