"""The conditions under which a centre takes part in a study."""

from fedasd.analyses.analysis import load_analysis
from fedasd.cohort import count_distinct
from fedasd.data.covariates import SEX_CODES
from fedasd.data.dataset import Dataset
from fedasd.deploy import keys
from fedasd.deploy.centre.settings import PEERS_DIRECTORY, SETTINGS_FILE, CentreSettings
from fedasd.deploy.deployed_study import require_deployable
from fedasd.errors import RequestRejectedError
from fedasd.study import Study
from fedasd.study.files import Sweep
from fedasd.training.memory import require_memory
from fedasd.training.strategies import get_strategy


def require_allowed_sweep(sweep: Sweep, centre_count: int, settings: CentreSettings) -> None:
    """Raise `RequestRejectedError` if the centre's `settings` do not allow `sweep`.

    This reads no data, so the reason can always be sent to the coordinator.
    """
    if centre_count < keys.MIN_CENTRE_COUNT:
        raise RequestRejectedError(
            f"a study requires at least {keys.MIN_CENTRE_COUNT} centres; got {centre_count}. "
            f"Copy the other centres' cards to {PEERS_DIRECTORY}/."
        )
    for study in sweep.points:
        load_analysis(study).validate(study)
        require_deployable(study)
        if study.is_private:
            _require_valid_guarantee(study, centre_count)
        else:
            _require_exact_sums_allowed(study, settings)


def require_usable_data(
    proposed_study: Study, resolved_study: Study, dataset: Dataset, settings: CentreSettings
) -> None:
    """Raise `RequestRejectedError` if `dataset` cannot be used for `proposed_study`.

    `resolved_study` adds the settings that the reader inferred from the data. Categories and
    classes must not be among them, because they would disclose values.
    """
    if count_distinct(dataset.cohort.groups) < settings.fewest_people:
        raise RequestRejectedError(
            f"the data has fewer than {settings.fewest_people} usable people (fewest_people)."
        )
    if proposed_study.is_private and dataset.diagnostics.inferences:
        raise RequestRejectedError(
            "a private study must not infer how to read a person's rows from other people's, and "
            f"{dataset.diagnostics.inferences[0]}."
        )
    for name, categories in resolved_study.data.categories.items():
        if name not in proposed_study.data.categories and categories != SEX_CODES:
            raise RequestRejectedError(
                f"the feature {name!r} is text. List its categories in data.categories."
            )
    if resolved_study.family != proposed_study.family:
        raise RequestRejectedError("the study must list the label's values in data.classes.")
    require_memory(proposed_study, dataset.cohort.layout)


def _require_valid_guarantee(study: Study, centre_count: int) -> None:
    """Reject the settings that simulation allows but that void the privacy guarantee."""
    if not 1 <= study.privacy.colluders < centre_count:
        raise RequestRejectedError(
            f"privacy.colluders must be from 1 to {centre_count - 1}; got "
            f"{study.privacy.colluders}. Each centre receives the totals and knows its own noise."
        )
    if study.evaluation.shuffle_labels:
        raise RequestRejectedError(
            "evaluation.shuffle_labels moves labels between people, which the sensitivity bound "
            "does not cover. Remove it."
        )


def _require_exact_sums_allowed(study: Study, settings: CentreSettings) -> None:
    if not settings.allow_exact_sums:
        raise RequestRejectedError(
            "the study is not private, and exact sums can expose people. Set privacy.epsilon in "
            "the proposal or in each centre's [[accept]] entry. Alternatively, if the consortium "
            f"is bound by contract, set allow_exact_sums = true in each {SETTINGS_FILE}."
        )
    if study.formula.random_terms and not settings.allow_partial_sums:
        raise RequestRejectedError(
            "the sums for the random terms of analysis.formula can be solved for the means of one "
            "centre, family or person. Remove those terms, or set allow_partial_sums = true in "
            f"each {SETTINGS_FILE}."
        )
    # A second sum weights the centres' updates differently, so the pair can be solved for one.
    has_second_sum = study.training.method != "exact" and get_strategy(study).sends_extra
    has_partial_sums = (
        has_second_sum or study.federation.fraction < 1 or study.evaluation.holds_out_sites
    )
    if has_partial_sums and not settings.allow_partial_sums:
        raise RequestRejectedError(
            "leave-site-out, train-site, federation.fraction < 1 and strategies with a second "
            "sum, such as SCAFFOLD, can expose one centre. Set allow_partial_sums = true in each "
            f"{SETTINGS_FILE}."
        )
