"""Fixed-point encoding, masking and the wire format."""

import json
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from fedasd.analyses.prediction.queries.moments import Moments
from fedasd.analyses.prediction.queries.update import Update
from fedasd.errors import RequestRejectedError
from fedasd.federation import fixedpoint, wire
from fedasd.federation.fixedpoint import FixedPoint
from fedasd.federation.masking import Masker, generate_key_pairs
from fedasd.models.batch import ModelBatch
from fedasd.study import Study


def build_maskers(site_count):
    private_keys, public_keys = generate_key_pairs(f"site {index}" for index in range(site_count))
    return [Masker(name, key, public_keys) for name, key in private_keys.items()]


def encode_values(encoding, values, masker=None, query_digest="q"):
    chunks = encoding.encode_arrays({"v": np.asarray(values)[None]})
    return np.concatenate(list(masker.mask_chunks(chunks, query_digest) if masker else chunks))


@given(
    site_count=st.integers(3, 9),
    bound=st.sampled_from([None, 1.0, 1e6, 2.0**40]),
    seed=st.integers(0, 2**32),
    is_at_limit=st.booleans(),
)
def test_masked_replies_are_uniform_and_sum_to_the_exact_total(
    site_count, bound, seed, is_at_limit
):
    rng, encoding = np.random.default_rng(seed), FixedPoint.from_bound(bound, site_count)
    values = encoding.limit * rng.uniform(-1, 1, (site_count, 2000))
    values *= 10.0 ** rng.integers(-30, 1, 2000)
    if is_at_limit:
        values[:] = encoding.limit * rng.choice([-1, 0, 1], 2000)
    replies = [
        encode_values(encoding, site_values, masker)
        for site_values, masker in zip(values, build_maskers(site_count), strict=True)
    ]
    unmasked_sum = np.sum([encode_values(encoding, site_values) for site_values in values], axis=0)
    assert np.array_equal(np.sum(replies, axis=0), unmasked_sum)
    expected = [float(sum(map(Fraction, column))) for column in values.T[:50]]
    actual = encoding.decode_chunks([unmasked_sum], {"v": (2000,)})["v"][:50]
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=site_count / encoding.scales[-1])
    for partial_sum in (*replies, np.sum(replies[1:], axis=0)):
        for byte in partial_sum.view(np.uint8).reshape(-1, 8).T:
            assert chisquare(np.bincount(byte >> 4, minlength=16)).pvalue > 1e-10


@pytest.mark.parametrize("value", [1.001, -1.001, np.nan, np.inf])
def test_value_outside_the_bound_is_rejected(value):
    with pytest.raises(RequestRejectedError, match="too large"):
        encode_values(FixedPoint.from_bound(1.0, 3), np.array([0.5, value]))


@pytest.mark.parametrize("bound", [None, 100.0])
def test_reply_of_several_chunks_round_trips(bound, monkeypatch):
    monkeypatch.setattr(fixedpoint, "CHUNK_SIZE", 9)
    reply = {"a": np.arange(20.0).reshape(4, 5), "empty": np.zeros((2, 0)), "b": -np.arange(7) / 4}
    encoding = FixedPoint.from_bound(bound, 3)
    content = wire.pack_reply(
        {name: values.shape for name, values in reply.items()},
        encoding.encode_arrays({name: values[None] for name, values in reply.items()}),
    )
    shapes_json, chunks = wire.unpack_reply(content)
    assert len(chunks) > 2
    np.testing.assert_equal(encoding.decode_chunks(chunks, json.loads(shapes_json)), reply)


def test_masks_depend_on_run_id_study_and_query_parameters():
    masker, encoding = build_maskers(3)[0], FixedPoint.from_bound(1.0, 3)

    def compute_mask(run_id="a", seed=0, folds=(0, 1)):
        header = wire.QueryHeader("Moments", run_id, Study(seed=seed).digest, 3)
        content = wire.pack_query(Moments("federated", np.array(folds)), header)
        return encode_values(encoding, np.zeros(4), masker, wire.hash_query(content)).tobytes()

    assert compute_mask() == compute_mask()
    variants = {}, {"run_id": "b"}, {"seed": 1}, {"folds": (0, 2)}
    assert len({compute_mask(**variant) for variant in variants}) == len(variants)


def test_query_round_trips():
    batch = ModelBatch(*np.arange(9 * 6, dtype=np.float32).reshape(9, 2, 3).mT)
    header = wire.QueryHeader("Update", "run", "study", 3)
    content = wire.pack_query(Update("local", batch, np.int64(7), ("a", "b")), header)
    query = wire.unpack_query(content, {"Update": Update})
    assert (query.arm, query.round_number, query.participants) == ("local", 7, ("a", "b"))
    np.testing.assert_equal(vars(query.batch), vars(batch))


def test_unregistered_query_type_is_rejected():
    header = wire.QueryHeader("Moments", "run", "study", 3)
    content = wire.pack_query(Moments("federated", np.array([0])), header)
    with pytest.raises(RequestRejectedError, match="not one that"):
        wire.unpack_query(content, {"Update": Update})
