"""The meta-analysis at in-process centres, under the rules on a centre's own figures."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from fedasd.analyses.associate.meta_queries import (
    SiteEstimateCounts,
    SiteEstimates,
    SiteEstimateSums,
)
from fedasd.analyses.associate.small_cells import CellPartition
from fedasd.cohort import Layout
from fedasd.deploy.coordinator.runner import close_run
from fedasd.errors import RequestRejectedError
from fedasd.runs.tables import convert_to_json
from fedasd.study.files import Sweep
from tests.consortium import Consortium
from tests.deploy.direct import (
    connect_centres,
    load_study,
    open_unchecked_session,
    run_across_centres,
)
from tests.meta_references import (
    FEATURES,
    META_COLUMNS,
    SETTINGS,
    combine_sites,
    fit_sites,
    generate_sites,
)
from tests.support import build_plan

STUDY_SETTINGS = SETTINGS | {"analysis.formula": "label * years + site"}


def build_parameters(width=2):
    return {
        "basis": np.eye(4) / 10,
        "has_site_terms": True,
        "adjustment": np.zeros(0),
        "origin": np.zeros(width),
        "feature_mask": np.ones(width, bool),
        "cell_partition": CellPartition(np.zeros(1), np.zeros(1, bool)),
    }


def build_sum_query(width=2):
    return SiteEstimateSums(
        **build_parameters(width),
        scales=np.ones(width),
        between_site_variances=np.zeros(width),
        is_first_round=False,
        has_random_effects=np.ones(width, bool),
        requires_consent=True,
    )


def approve_study(frame, directory, publishing_centres):
    consortium = Consortium(directory, frame.site.unique())
    for name, rows in frame.groupby("site"):
        rows.drop(columns="site").to_csv(path := directory / f"{name}.csv", index=False)
        options = {"publish_own_figures": name in publishing_centres}
        consortium.accept_study("behavioral", {name: path}, STUDY_SETTINGS, **options)
    return load_study(STUDY_SETTINGS)


@pytest.mark.parametrize(
    ("site_count", "publishing_centres", "is_combined", "listed_sites"),
    [(3, "abc", True, "abc"), (3, "ab", False, ""), (6, "bcdef", True, "f")],
)
def test_centres_give_what_their_settings_allow(
    tmp_path, site_count, publishing_centres, is_combined, listed_sites
):
    frame = generate_sites(site_count).fillna(12)
    point, _ = run_across_centres(tmp_path, approve_study(frame, tmp_path, publishing_centres))
    table = pd.DataFrame(point["tables"]["associations"])
    expected = [combine_sites(fit_sites(frame, name, "label * years")) for name in FEATURES]
    np.testing.assert_allclose(table[META_COLUMNS], expected if is_combined else np.nan, 1e-6)
    rows = point["tables"].get("associations_by_site", [])
    assert {row["site"] for row in rows} == set(listed_sites)
    assert point["tables"]["fitted_curves"]


def test_silent_centres_reply_with_zeros_whatever_is_requested(tmp_path):
    study = approve_study(generate_sites(3), tmp_path, "a")
    session = open_unchecked_session(connect_centres(tmp_path, study))
    parameters = build_parameters() | {"site_names": ("a", "b", "c")}
    slots = session(SiteEstimates(**parameters, is_requested=np.ones((3, 2), bool)))
    counts = session(SiteEstimateCounts(**parameters, is_strongest=np.ones(2, bool)))
    for values in (*vars(slots).values(), counts.person_counts):
        assert values.any(axis=1).tolist() == [True, False, False]
    assert session(build_sum_query()).site_count.tolist() == [1, 1]


def test_centres_do_not_receive_the_estimates_by_site(tmp_path, monkeypatch):
    study, messages = approve_study(generate_sites(3), tmp_path, "abc"), []
    federation = connect_centres(tmp_path, study).federation
    monkeypatch.setattr(federation, "broadcast_message", lambda *arguments: [])
    monkeypatch.setattr(
        "fedasd.deploy.coordinator.runner.pack_control_message",
        lambda **fields: messages.append(fields),
    )
    tables = {"any_name": [{"site": "a", "estimate": 0.125}], "pooled": [{"estimate": 0.375}]}
    record = {"points": [{"tables": tables}], "tables": tables}
    close_run(federation, Sweep("", {}, (study,), None), record)
    text = json.dumps(convert_to_json(messages))
    assert "0.125" not in text and text.count("0.375") == 2


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (replace(build_sum_query(4), requires_consent=False), "requires_consent"),
        (replace(build_sum_query(4), between_site_variances=-np.ones(4)), "not be negative"),
        (
            SiteEstimates(*build_parameters(4).values(), tuple("abc"), np.ones((3, 4), bool)),
            "most 3",
        ),
        (
            SiteEstimateCounts(*build_parameters(4).values(), tuple("abc"), np.ones(4, bool)),
            "most 3",
        ),
    ],
)
def test_plan_rejects_parameters_that_would_disclose_more(query, message):
    plan = build_plan(load_study(STUDY_SETTINGS), Layout.table(list("wxyz")), tuple("abc"))
    with pytest.raises(RequestRejectedError, match=message):
        plan.check_parameters(query)
