"""Features for comparing methods: skew, personalisation, metrics by round and traffic counts."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

from fedasd import FedasdError
from fedasd.data import partition
from fedasd.engines.node import SharedNode
from fedasd.federation import wire
from fedasd.study import Study
from tests.support import build_table_cohort, get_weights

FEDAVG = {"training__method": "fedavg", "evaluation__folds": 3}


def generate_rows(row_count=4000, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((row_count, 4)) * [1, 10, 100, 1]
    return features, features[:, 0] + rng.standard_normal(row_count) > 0


def test_quantity_skew_varies_client_sizes_and_preserves_class_fractions():
    cohort = build_table_cohort(*generate_rows())
    study = Study(federation={"clients": 8, "partition": "quantity", "alpha": 1})
    client_rows = partition.partition_rows(cohort, study).values()
    assert sorted(np.concatenate(list(client_rows))) == list(range(4000))
    assert max(map(len, client_rows)) > 4 * min(map(len, client_rows))
    for rows in client_rows:
        assert abs(cohort.outcome[rows].mean() - 0.5) < 2 / len(rows) ** 0.5


def test_feature_skew_shifts_each_client_in_units_of_feature_sd():
    cohort = build_table_cohort(*generate_rows())
    study = Study(federation={"clients": 200, "feature_skew": 0.5})
    shifts = partition.apply_feature_skew(cohort, study).features - cohort.features
    client_rows = partition.partition_rows(cohort, study).values()
    assert max(np.ptp(shifts[rows], axis=0).max() for rows in client_rows) < 1e-9
    np.testing.assert_allclose(shifts.std(axis=0), [0.5, 5, 50, 0.5], rtol=0.15)


def test_feature_skew_applies_to_every_arm_and_adds_a_warning(run_study):
    settings = {"training__method": "exact", "evaluation__baselines": ["pooled"]}
    run = run_study(
        "behavioral", generate_rows(600), [3, 6], federation__feature_skew=2, **settings
    )
    auc = run.results.pivot(index="clients", columns="arm", values="auc")
    assert np.allclose(auc.federated, auc.pooled, atol=1e-4) and auc.pooled.nunique() == 2
    assert run.results.caution.str.contains("Artificial").all()


def test_feature_skew_is_rejected_for_real_sites(run_study):
    with pytest.raises(FedasdError, match=r"federation\.feature_skew"):
        run_study("behavioral", generate_rows(600), "sites", federation__feature_skew=2)


def generate_sites_with_opposite_slopes():
    features, labels = generate_rows(600)
    table = pd.DataFrame(features, columns=list("abcd")).assign(label=labels * 1)
    return {"north": table[:400], "south": table[400:].assign(a=-table.a)}


@pytest.mark.parametrize("kind", ["logistic", "mlp"])
def test_personalisation_fits_a_site_with_an_opposite_slope(kind, run_study):
    settings = {"data__features": list("abcd"), "model__kind": kind, "evaluation__folds": 3}
    settings |= (
        {"training__method": "exact"}
        if kind == "logistic"
        else {"training__method": "fedavg", "training__rounds": 3, "training__rate": 0.01}
    )
    sites = generate_sites_with_opposite_slopes()
    settings["data__centres"] = {name: {"confirmed": ["label"]} for name in sites}
    run = run_study("behavioral", sites, evaluation__baselines=["personalised"], **settings)
    auc = run.sites.pivot(index="site", columns="arm", values="auc")
    assert auc.federated.south < 0.5 and auc.personalised.min() > 0.72
    run_without_baseline = run_study("behavioral", sites, **settings)
    assert np.array_equal(get_weights(run), get_weights(run_without_baseline))


def test_personalisation_does_not_train_on_test_rows(run_study):
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((300, 100)), rng.random(300) < 0.5
    settings = {"evaluation__baselines": ["personalised"], "training__personal_epochs": 100}
    assert run_study("behavioral", noise, 5, **FEDAVG, **settings).results.auc.max() < 0.6


@pytest.mark.parametrize(
    ("outcome", "metric"), [("binary", "auc"), ("continuous", "r2"), ("multiclass", "accuracy")]
)
def test_round_metrics_match_a_run_with_that_many_rounds(outcome, metric, run_study):
    features, labels = generate_rows(300)
    labels = {
        "binary": labels,
        "continuous": features[:, 0] + labels,
        "multiclass": labels + (features[:, 3] > 0) * 1,
    }[outcome]
    settings = FEDAVG | {"data__outcome": outcome, "training__rate": 0.05, "training__penalty": 1}
    run_rounds = partial(run_study, "behavioral", (features, labels), 3, **settings)
    long_run = run_rounds(training__rounds=6, evaluation__by_round=True, report=True)
    short_run = run_rounds(training__rounds=2)
    curve = long_run.table("rounds").set_index("round")[metric]
    assert curve.index.tolist() == [1, 2, 3, 4, 5, 6]
    assert curve[[2, 6]].tolist() == pytest.approx(
        [short_run.results[metric][0], long_run.results[metric][0]]
    )
    assert (long_run.folder / "figures/test_curves.png").exists()


def test_by_round_preserves_results_and_its_last_round_matches_them(run_study):
    settings = FEDAVG | {"evaluation__calibrate": True, "evaluation__threshold": "sensitivity:0.9"}
    default_run = run_study("behavioral", generate_rows(300), 3, **settings)
    recorded_run = run_study(
        "behavioral", generate_rows(300), 3, evaluation__by_round=True, **settings
    )
    assert default_run.results.equals(recorded_run.results)
    metrics = ["auc", "sensitivity", "brier"]
    np.testing.assert_allclose(
        recorded_run.table("rounds")[metrics].iloc[-1], default_run.results[metrics].iloc[0]
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"training__method": "exact"},
        {"training__method": "scaffold"},
        {"privacy__epsilon": 2, "evaluation__baselines": []},
    ],
)
def test_traffic_counts_match_the_intercepted_messages(
    settings, run_study, generated_data_directory, monkeypatch
):
    exchange_bytes, handle_query = [], SharedNode.handle_query

    def record_exchange(node, content, context):
        reply = handle_query(node, content, context)
        # A simulated private study also runs an exact reference, whose traffic is excluded.
        if node._study.is_private == ("privacy__epsilon" in settings):
            buffers = [value for value in content["query"].values() if isinstance(value, bytes)]
            reply_bytes = sum(chunk.nbytes for chunk in wire.unpack_reply(reply)[1])
            exchange_bytes.append(3 * (sum(map(len, buffers)) + reply_bytes))
        return reply

    monkeypatch.setattr(SharedNode, "handle_query", record_exchange)
    table = pd.read_csv(generated_data_directory / "questionnaire.csv")
    centres = {name: table[start::3] for start, name in enumerate("abc")}
    baselines = {"evaluation__baselines": ["pooled", "local", "covariates", "personalised"]}
    results = run_study("behavioral", centres, **baselines | settings).results.set_index("arm")
    assert results.exchanges.sum() == len(exchange_bytes)
    assert results.bytes_sent.sum() == sum(exchange_bytes)
    if "pooled" in results.index:
        assert results.exchanges[["pooled", "local", "personalised"]].tolist() == [0, 1, 1]


def test_by_round_is_rejected_above_its_memory_limit(run_study):
    with pytest.raises(FedasdError, match="over 2 GB of scores"):
        run_study(
            "behavioral",
            generate_rows(),
            3,
            evaluation__by_round=True,
            training__rounds=10**5,
            **FEDAVG,
        )
