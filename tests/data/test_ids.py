"""Splitting, normalization and matching of person ids."""

import pytest

from fedasd.data.ids import AmbiguousIdError, IdIndex, match_ids, normalize_visit, split_visit


@pytest.mark.parametrize(
    ("identifier", "expected"),
    [
        ("sub-001_ses-2", ("sub-001", "2")),
        ("sub-001_ses-baseline_run-1", ("sub-001", "baseline")),
        ("sub-001_ses-1.long.sub-001", ("sub-001", "1")),
        ("sub-001_run-2", ("sub-001", "")),
        ("P001 Visit 2", ("P001", "2")),
        ("P001_V2", ("P001", "V2")),
        ("17-followup", ("17", "followup")),
        ("NDAR_INV12V4", ("NDAR_INV12V4", "")),
        ("site_V3", ("site_V3", "")),
        ("1-11", ("1-11", "")),
    ],
)
def test_split_visit(identifier, expected):
    assert split_visit(identifier) == expected


def test_visit_spellings_are_equal():
    assert {normalize_visit(visit) for visit in ("2", "02", "ses-02", "V2", "Visit 2")} == {"2"}


@pytest.mark.parametrize(
    ("ids", "reference_ids", "expected"),
    [
        (["sub-0050002", "7.0"], ["50002", "7"], {"sub-0050002": "50002", "7.0": "7"}),
        (["11-1", "2-1"], ["1-11", "2-1"], {"2-1": "2-1"}),
        (["01", "1"], ["1", "01"], {"01": "01", "1": "1"}),
        (["sub-12034"], ["12-034"], {"sub-12034": "12-034"}),
        (["UM_1_0050272"], ["1", "50272"], {"UM_1_0050272": "50272"}),
        (["50272"], ["UM_1_0050272"], {"50272": "UM_1_0050272"}),
        (["p1"], ["p1", "p1b"], {"p1": "p1"}),
    ],
)
def test_match_ids(ids, reference_ids, expected):
    assert match_ids(ids, IdIndex(reference_ids)) == expected


@pytest.mark.parametrize(
    ("ids", "reference_ids"),
    [
        (["001"], ["1", "01"]),
        (["p1", "p01"], ["p1"]),
        (["nyu_5", "ucla_5"], ["5"]),
        (["4", "phantom_5"], ["4", "5"]),
        (["sub-111"], ["1-11", "11-1"]),
    ],
)
def test_match_that_is_not_one_to_one_is_rejected(ids, reference_ids):
    with pytest.raises(AmbiguousIdError):
        match_ids(ids, IdIndex(reference_ids))
