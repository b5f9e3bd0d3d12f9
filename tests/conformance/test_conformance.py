"""Run every registered analysis, family and mechanism on every hazard."""

import html
import re
import traceback
from itertools import chain

import pytest

from fedasd.errors import FedasdError
from tests.conformance import (  # noqa: F401  (each registers its checks)
    association_checks,
    descriptive_checks,
    meta_analysis_checks,
    normative_checks,
    prediction_checks,
    psychometrics_checks,
)
from tests.conformance.cells import Cell, CellRunner, list_cells
from tests.conformance.checks import CHECKS_BY_TABLE, GENERAL_CHECKS, list_checks
from tests.conformance.expectations import DEFECTS, REFUSALS, select_entries
from tests.conformance.hazards import HAZARDS
from tests.conformance.mixed_checks import MIXED_MODEL_TABLES

CELLS = list_cells()
# A report takes longer than its run, so it is rendered for one hazard, which has a warning.
REPORT_CELLS = [
    cell
    for cell in CELLS
    if cell.hazard == "site_confounding" and not select_entries(REFUSALS, cell)
]


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return CellRunner(tmp_path_factory.mktemp("conformance"))


def collect_failures(result):
    """Run all checks that apply to `result`, and return the traceback of each that fails."""
    failures = {}
    for check in list_checks(result):
        try:
            check(result)
        except AssertionError:
            failures[check] = traceback.format_exc()
    return failures


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_cell_is_correct_or_refused(runner, cell):
    if refusals := select_entries(REFUSALS, cell):
        (refusal,) = refusals
        with pytest.raises(FedasdError, match=re.escape(refusal.message_fragment)) as error:
            runner.get_result(cell)
        assert len(str(error.value).splitlines()) == 1
        return
    failures = collect_failures(runner.get_result(cell))
    defects = {defect.check: defect.description for defect in select_entries(DEFECTS, cell)}
    messages = [text for check, text in failures.items() if check not in defects]
    messages += [
        f"{check.__name__} no longer fails. Remove this cell from DEFECTS."
        for check in defects
        if check not in failures
    ]
    if messages:
        pytest.fail("\n".join(messages), pytrace=False)
    if defects:
        pytest.xfail(" ".join(defects.values()))


@pytest.mark.parametrize("hazard", HAZARDS)
def test_mixed_model_is_correct(runner, hazard):
    result = runner.run_cell(Cell("associate", "binary", "exact", hazard), "(1 | site)")
    assert result.tables.keys() >= set(MIXED_MODEL_TABLES)
    for check in chain(GENERAL_CHECKS, *map(CHECKS_BY_TABLE.get, MIXED_MODEL_TABLES)):
        check(result)


@pytest.mark.parametrize("cell", REPORT_CELLS, ids=str)
def test_report_renders_with_its_warnings(runner, cell):
    result = runner.get_result(cell)
    page = result.run.write_report().read_text(encoding="utf-8")
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
    assert not {"nan", "None"} & set(text.split())
    for warning in result.point["cautions"]:
        assert warning in text


def test_expectations_name_only_existing_cells():
    for entry in (*REFUSALS, *DEFECTS):
        for index, pattern in enumerate(entry.cells.split("-")):
            valid_names = {"*", *(cell[index] for cell in CELLS)}
            assert set(pattern.split("|")) <= valid_names, entry.cells
