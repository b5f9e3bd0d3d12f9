"""Check report.html and its figures: escaping, self-containment and the shared sections."""

import csv
import html
import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import fedasd
from fedasd.analyses.participants import build_participant_table
from tests.support import ROOT, run_cli

INJECTIONS = ["<script>alert(1)</script>", "=1+1", r"$\frac$", "{{ 6 * 7 }}"]
CONTROL_CHARACTERS = "x\r=2+2\x01\x1b[0m"
DESCRIBE = {"analysis__kind": "describe", "evaluation__baselines": None}


@pytest.fixture
def questionnaire(generated_data_directory):
    return pd.read_csv(generated_data_directory / "questionnaire.csv")


def read_page(run):
    return (run.folder / "report.html").read_text().replace("\xa0", " ")


def write_predictions(run, frame, directory):
    frame.to_csv(directory / "new.csv", index=False, quoting=csv.QUOTE_ALL)
    process = run_cli("predict", run.folder, directory / "new.csv", "--out", run.folder / "new.csv")
    assert process.returncode == 0, process.stderr


def test_user_text_is_never_markup_or_a_formula(run_study, questionnaire, tmp_path):
    frame = questionnaire.rename(
        columns=dict(zip(["A1", "A2", "A3", "A4"], INJECTIONS, strict=True))
    )
    frame = frame.assign(centre=INJECTIONS * 80, id=[f"=A{row}" for row in frame.index])
    run = run_study(
        "behavioral",
        frame,
        report=True,
        data__features=INJECTIONS,
        data__site="centre",
        evaluation__baselines=["pooled", "local"],
    )
    page = read_page(run)
    assert "<script" not in page and all(html.escape(text) in page for text in INJECTIONS)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert "It equalled pooling" in page
    labels = "".join(ElementTree.parse(run.folder / "figures/sites.svg").getroot().itertext())
    assert all(text in labels for text in INJECTIONS)

    write_predictions(run, frame, tmp_path)
    cells = [
        cell
        for path in run.folder.glob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert {"'=1+1", "'=A0"} <= set(cells) and not any(cell.startswith("=") for cell in cells)


def test_control_characters_split_no_row_and_break_no_figure(run_study, questionnaire, tmp_path):
    frame = questionnaire.assign(
        centre=[CONTROL_CHARACTERS, "b"] * 160,
        id=[f"{CONTROL_CHARACTERS}{row}" for row in questionnaire.index],
    )
    run = run_study(
        "behavioral", frame, report=True, data__site="centre", data__caution=CONTROL_CHARACTERS
    )
    assert all(ElementTree.parse(path) for path in (run.folder / "figures").glob("*.svg"))
    write_predictions(run, frame, tmp_path)
    assert len((run.folder / "new.csv").read_text().splitlines()) == 321
    for path in run.folder.glob("*.csv"):
        assert not re.search(r"^=|[\r\x01\x1b]", path.read_bytes().decode(), re.MULTILINE)


def test_report_is_rebuilt_from_the_run_directory_alone(
    run_study, generated_data_directory, tmp_path
):
    run = run_study("abide", generated_data_directory / "fmri", report=True)
    expected = (run.folder / "report.html").read_text()
    moved = run.folder.rename(tmp_path / "moved")
    shutil.rmtree(moved / "figures")
    (moved / "report.html").unlink()
    assert run_cli("report", moved).returncode == 0
    assert (moved / "report.html").read_text() == expected
    assert all("Generated data" in path.read_text() for path in (moved / "figures").glob("*.svg"))
    assert (moved / "figures/arms.png").read_bytes().startswith(b"\x89PNG")


def test_sweep_plot_follows_the_headline_and_precedes_table_one(run_study, questionnaire):
    settings = {"training__method": "exact", "evaluation__folds": 2}
    page = read_page(run_study("behavioral", questionnaire, [3, 10], report=True, **settings))
    markers = 'class="lead"', "Accuracy against client count", "<table>", "Who took part"
    positions = [page.index(marker) for marker in markers]
    assert positions == sorted(positions)
    assert "The threshold was a probability of 0.5." in page
    assert "<th>Autism<th>Control<th>Unlabelled" in page


def test_table_one_has_group_sizes_and_counts_of_yes_no_items(run_study, questionnaire):
    # Its quartiles are 0 and 1 too, so only its moments tell it from a yes/no item.
    frame = questionnaire.assign(visits=np.resize([0, 0, 0, 0, 1, 1, 1, 1, 1, 2], 320))
    run = run_study("behavioral", frame, data__features=["A1", "visits"], **DESCRIBE)
    table = build_participant_table(run.record["points"][0])
    assert table.header[1:4] == ["Overall (N = 320)", "Control (N = 192)", "Autism (N = 128)"]
    cells = {title: cells for title, *cells in table.rows}
    groups = frame.A1, *(values for _, values in frame.groupby("class").A1)
    assert cells["A1 = 1"][:3] == [f"{group.sum()} ({group.mean():.1%})" for group in groups]
    assert "visits, mean (SD)" in cells


def test_deployed_private_counts_are_reported_as_approximate(run_study, questionnaire):
    run = run_study("behavioral", questionnaire, 3, privacy__epsilon=8, **DESCRIBE)
    run.record["points"][0]["simulated"] = False
    run.write_report()
    page = read_page(run)
    assert "The study has about " in page and "Overall (N ≈ " in page
    assert "does not release who was left out" in page and "ε = 8 and δ = 1e-05" in page


def test_unused_columns_share_one_note(run_study, questionnaire):
    frame = questionnaire.assign(**{f"copy{index}": questionnaire["class"] for index in range(30)})
    run = run_study("behavioral", frame, data__label="class", data__features=["A1"])
    (note,) = [note for note in run.record["points"][0]["notes"] if "not used" in note]
    assert "'copy9' and 20 more predicts the label" in note


def test_key_that_a_template_lacks_is_reported_as_a_damaged_record(tmp_path):
    record = json.loads((ROOT / "tests/stored/format-2/run.json").read_text())
    del record["points"][0]["arms"]["federated"]["n"]
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(fedasd.FedasdError, match="incomplete or damaged"):
        fedasd.Run(tmp_path).write_report()
