"""One sweep point from start to finish, for every family, mechanism and source of the model."""

from fedasd.analyses.analysis import FederationContext, Result
from fedasd.analyses.document import Row
from fedasd.analyses.prediction.arms import FEDERATED, SITE
from fedasd.analyses.prediction.exact_solver import solve_exactly
from fedasd.analyses.prediction.pooled import score_pooled_arms
from fedasd.analyses.prediction.private.preview import score_pooled_baselines
from fedasd.analyses.prediction.private.solver import solve_privately
from fedasd.analyses.prediction.tables import build_point_tables
from fedasd.evaluation.site_confounding import check_sites
from fedasd.families import Family
from fedasd.federation.session import QuerySession
from fedasd.federation.site import Site
from fedasd.federation.traffic import Traffic
from fedasd.storage import Arrays
from fedasd.study import Study

# How far above chance a within-site metric must be. One reversed site in three can pull an AUC
# down to about this.
MIN_SIGNAL = 0.02


def analyse(session: QuerySession, study: Study, context: FederationContext) -> Result:
    """Check the sites, run the study's solver, and tabulate its evaluation."""
    census, family, site_count = context.census, study.family, len(context.sites)
    site_check = check_sites(session, census.labels, census.design_effect, context.pooled_site)
    if study.is_private:
        evaluated = solve_privately(session, study, context)
    else:
        evaluated = solve_exactly(session, study, context, site_check.is_label_site_dependent)
    performance = evaluated.performance
    arms = {
        name: record | vars(evaluated.traffic.get(name, Traffic()))
        for name, record in performance.build_arm_records().items()
        if name != SITE.name or _is_above_chance(family, record)
    }
    compares_sites = study.has_heterogeneous_clients and site_count > 1
    compares_sites &= any(family.within_site_metric.name in record for record in arms.values())
    reversed_count = performance.details.get("reversed_sites", 0) * compares_sites
    return evaluated.result + Result(
        tables=build_point_tables(study, arms, performance.estimates, census.labels),
        notes=(*performance.notes, *session.plan.omission_notes),
        cautions=(
            *site_check.warnings,
            *_warn_of_reversal(family, arms[FEDERATED.name], reversed_count, site_count),
        ),
        details=performance.details | {"arms": arms, "within_site": compares_sites},
    )


def pool(pooled_site: Site) -> Arrays:
    """Return the out-of-fold scores of the solver's pooled baselines."""
    study = pooled_site.study
    if study.is_validation:
        return {}
    return (score_pooled_baselines if study.is_private else score_pooled_arms)(pooled_site)


def _is_above_chance(family: Family, record: Row) -> bool:
    metric = family.primary_metric
    _, low, _ = record[metric.name]
    return low is not None and low > metric.chance_value


def _warn_of_reversal(
    family: Family, record: Row, reversed_count: int, site_count: int
) -> tuple[str, ...]:
    """Return a warning if a model with signal ranks the wrong way round at some sites.

    Without signal, folds that share persons make a site look reversed by chance.
    """
    metric = family.within_site_metric
    if not reversed_count or record[metric.name][0] - MIN_SIGNAL <= metric.chance_value:
        return ()
    return (
        f"At {reversed_count} of {site_count} sites the model ranks people the wrong way round. "
        "Check how the label is coded there.",
    )
