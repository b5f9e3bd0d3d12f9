"""Parsing of table files in every supported format and dialect, and joining of tables."""

import re

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fedasd import FedasdError
from fedasd.data.diagnostics import DataIssue
from fedasd.data.tables import table
from fedasd.data.tables.formats import read_table
from tests.support import format_diagnostics, read_dataset

FEATURES = ["A1", "A2", "weight", "sex", "town"]


@pytest.fixture
def frame(generated_data_directory):
    frame = pd.read_csv(generated_data_directory / "questionnaire.csv").head(60)
    weight = np.where(frame.index % 7, frame.age + 0.25, np.nan)
    return frame.assign(weight=weight, town=["Łódź", "Old, Town"] * 30)


def read_arrays(data):
    """Return the features, outcome, sex, age and feature names that are parsed from `data`."""
    cohort = read_dataset("behavioral", data, data__features=FEATURES).cohort
    covariates = cohort.get_covariate("sex"), cohort.get_covariate("age")
    return cohort.features, cohort.outcome, *covariates, cohort.layout.names


def recode_binary_columns(frame, true_value, false_value):
    codes = {1: true_value, 0: false_value}
    return frame.assign(**{name: frame[name].map(codes) for name in ("A1", "class")})


def insert_description_rows(frame, *formatters):
    """Return CSV text with a row below the header for each function of the column name."""
    header, body = frame.to_csv(index=False).split("\n", 1)
    return "\n".join([header, *(",".join(map(formatter, frame)) for formatter in formatters), body])


CSV_WRITERS = {
    "semicolons and decimal commas": lambda frame: frame.to_csv(index=False, sep=";", decimal=","),
    "tabs": lambda frame: frame.to_csv(index=False, sep="\t"),
    "byte-order mark": lambda frame: "\ufeff" + frame.to_csv(index=False),
    "CR": lambda frame: frame.to_csv(index=False, lineterminator="\r"),
    "blank lines": lambda frame: frame.to_csv(index=False, lineterminator="\r\n\r\n") + ",,,\n",
    "title": lambda frame: "Screening, wave 2\nExported:,today\n\n" + frame.to_csv(index=False),
    "index": lambda frame: frame.to_csv(),
    "upper case": lambda frame: frame.to_csv(index=False).upper(),
    "padding": lambda frame: (
        frame.map(lambda cell: f" {cell} ").rename(columns=" {} ".format).to_csv(index=False)
    ),
    "question marks": lambda frame: frame.to_csv(index=False, na_rep="?"),
    "spreadsheet errors": lambda frame: frame.to_csv(index=False, na_rep="#VALUE!"),
    "default missing code": lambda frame: frame.to_csv(index=False, na_rep="-9999.0"),
    "yes and no": lambda frame: recode_binary_columns(frame, "YES", "no").to_csv(index=False),
    "true and false": lambda frame: (
        recode_binary_columns(frame, True, False)
        .replace({"m": "Male", "f": "FEMALE"})
        .to_csv(index=False)
    ),
    "column aliases": lambda frame: frame.rename(
        columns={"A1": "a1_score", "class": "Class/ASD", "sex": "Gender"}
    ).to_csv(),
    "full-width letter and full stop": lambda frame: frame.to_csv().replace(
        "Town", "\uff34own.", 1
    ),
    "reversed columns": lambda frame: frame.iloc[:, ::-1].to_csv(index=False),
    "description row": lambda frame: insert_description_rows(frame, "What is the {}?".format),
    "qualtrics": lambda frame: insert_description_rows(
        frame, str, '"{{""ImportId"":""{}""}}"'.format
    ),
    "unit row": lambda frame: insert_description_rows(
        frame, lambda name: {"age": "years", "weight": "kg"}.get(name, "")
    ),
    "unit row of dashes": lambda frame: insert_description_rows(frame, lambda name: "-"),
    "summary rows": lambda frame: pd.concat(
        [frame, frame[["age", "weight"]].agg(["mean", "std", "max"]).reset_index(names="id")]
    ).to_csv(index=False),
    "repeated header": lambda frame: (
        frame[:20].to_csv(index=False) + frame[20:].to_csv(index=False)
    ),
    "unnamed column of notes": lambda frame: frame.assign(
        **{"": ["see\nabove", *[""] * 59]}
    ).to_csv(index=False),
    "unused duplicate columns": lambda frame: pd.concat([frame, frame.A3, frame.A3], axis=1).to_csv(
        index=False
    ),
    "unused thousands separators": lambda frame: frame.assign(income="1,200").to_csv(index=False),
}


@pytest.mark.parametrize("dialect", CSV_WRITERS)
def test_csv_dialects_parse_identically(dialect, frame, tmp_path):
    (tmp_path / "table.csv").write_bytes(CSV_WRITERS[dialect](frame).encode())
    np.testing.assert_equal(read_arrays(tmp_path / "table.csv"), read_arrays(frame))


@pytest.mark.parametrize(
    ("encoding", "town"),
    [("utf-16", "Łódź"), ("cp1252", "São Paulo"), ("cp1252", "Zürich"), ("cp1251", "Новосибирск")],
)
def test_windows_encodings_are_detected(encoding, town, frame, tmp_path):
    frame = frame.assign(town=[town, "Old, Town"] * 30)
    frame.to_csv(tmp_path / "table.csv", index=False, encoding=encoding)
    np.testing.assert_equal(read_arrays(tmp_path / "table.csv"), read_arrays(frame))


def test_binary_formats_parse_identically(frame, tmp_path):
    frame = frame.assign(town=["Bath", "Old, Town"] * 30)
    with pd.ExcelWriter(tmp_path / "table.XLSX", engine="openpyxl") as writer:
        pd.DataFrame(["Notes"]).to_excel(writer, sheet_name="notes")
        pd.concat([frame] * 3).to_excel(writer, sheet_name="all waves")
        writer.sheets["all waves"].sheet_state = "hidden"
        frame.to_excel(writer, sheet_name="data", index=False, startrow=2, startcol=1)
        writer.sheets["data"]["A1"] = "A title"
    frame = frame.rename(columns={"class": "label"})
    pyreadstat.write_sav(frame, tmp_path / "table.sav")
    pyreadstat.write_xport(frame, tmp_path / "table.xpt")
    frame.assign(label=pd.Categorical.from_codes(1 - frame.label, ["ASD", "TD"])).to_stata(
        tmp_path / "table.dta", write_index=False
    )
    frame.convert_dtypes().set_index("id").to_parquet(tmp_path / "table.parquet")
    for path in tmp_path.iterdir():
        np.testing.assert_equal(read_arrays(path), read_arrays(frame))


@pytest.mark.parametrize(
    ("captions", "row_count"),
    [("Ann Bo Total:", 2), ("Ann Bo Max", 3), ("total partial total", 3), ("Ann Total Bo", 3)],
)
def test_only_a_final_row_with_its_own_caption_is_a_summary(captions, row_count, tmp_path):
    path = tmp_path / "table.xlsx"
    pd.DataFrame({"name": captions.split(), "score": [1, 2, 3]}).to_excel(path, index=False)
    assert len(read_table(path)) == row_count


def test_spreadsheet_error_cells_are_reported(frame, tmp_path):
    path = tmp_path / "table.xlsx"
    frame.to_excel(path, index=False)
    workbook = openpyxl.load_workbook(path)
    workbook.active["B5"], workbook.active["B6"] = "#DIV/0!", "#N/A"
    workbook.save(path)
    dataset = read_dataset("behavioral", path)
    assert "'A1' has a spreadsheet error in 2 cells" in format_diagnostics(dataset)
    assert dataset.diagnostics.issue_counts[DataIssue.MISSING_VALUES] == 2


ARFF_HEADER = """@RELATION r
@attribute 'a b' NUMERIC % note
@Attribute t string
@attribute c { no , yes }
@DATA
"""


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ("1,x,yes % a note, with commas", ["1", "x", "yes"]),
        ("1\tx\tyes", ["1", "x", "yes"]),
        ("1 'x y'  yes", ["1", "x y", "yes"]),
        ('1, "Cote d\'Ivoire, 5%", yes', ["1", "Cote d'Ivoire, 5%", "yes"]),
        (r"1,'it\'s {here}',yes", ["1", "it's {here}", "yes"]),
        ("1,Cote d'Ivoire,yes", ["1", "Cote d'Ivoire", "yes"]),
        ("?,x,yes,{1}", ["?", "x", "yes"]),
        ("{1 'x, y'}", ["0", "x, y", "no"]),
        ("{0 2.5, 1 x, 2 yes}", ["2.5", "x", "yes"]),
    ],
)
def test_arff_rows_parse_according_to_the_specification(row, expected, tmp_path):
    path = tmp_path / "table.arff"
    path.write_text("% A long, long comment\n" * 80 + ARFF_HEADER + f"% note\n\n{row}\n")
    assert {column.name: column.text().tolist() for column in read_table(path).columns} == {
        name: [value] for name, value in zip(["a b", "t", "c"], expected, strict=True)
    }


@pytest.mark.parametrize("row", ["1,x", "{7 1}", "1,x,yes,{3}", "{0}"])
def test_malformed_arff_row_is_rejected_with_its_line_number(row, tmp_path):
    (tmp_path / "table.arff").write_text(f"{ARFF_HEADER}1,x,no\n{row}\n")
    with pytest.raises(FedasdError, match=r"table\.arff, line 7"):
        read_table(tmp_path / "table.arff")


@pytest.mark.parametrize(
    ("format_invalid_csv", "message"),
    [
        (lambda frame: "\0\1\2" * 99, "neither text nor"),
        (lambda frame: "", "no rows"),
        (lambda frame: frame.to_csv(index=False)[:-20], "line 61: .* cells under a header"),
        (
            lambda frame: frame.to_csv(index=False).replace('"Old, Town"', "Old, Town", 1),
            "line 3: 17 cells",
        ),
        (lambda frame: frame.to_csv(index=False) + '61,"1,0', "line 62: a quote is never closed"),
        (lambda frame: frame.assign(weight="3,250").to_csv(), "line 2, column 'weight'.*thousands"),
        (
            lambda frame: frame.assign(
                note="two\nlines", **{"class": [*frame["class"][:59], "secret"]}
            ).to_csv(),
            "line 120.*third value",
        ),
        (lambda frame: frame.rename(columns={"A3": "A2"}).to_csv(), "could both be"),
        (lambda frame: frame.drop(columns="A2").to_csv(), "no column 'A2'"),
        (
            lambda frame: frame.assign(town=[f"secret {row}" for row in range(60)]).to_csv(),
            "categories",
        ),
        (
            lambda frame: frame.assign(weight=[f"{min(row, 50)} kg" for row in range(60)]).to_csv(),
            "without units",
        ),
    ],
)
def test_invalid_table_is_rejected_with_its_location_and_without_cell_values(
    format_invalid_csv, message, frame, tmp_path
):
    (tmp_path / "invalid.csv").write_text(format_invalid_csv(frame))
    with pytest.raises(FedasdError, match=message) as error:
        read_arrays(tmp_path / "invalid.csv")
    assert "invalid.csv" in str(error.value)
    assert not re.search("secret|3,250|\n", str(error.value))


@pytest.mark.parametrize("suffix", ["xlsx", "sav", "dta", "xpt", "sas7bdat", "parquet"])
def test_corrupt_file_is_rejected(suffix, tmp_path):
    (tmp_path / f"table.{suffix}").write_text("not that format\n" * 99)
    with pytest.raises(FedasdError, match="cannot be opened"):
        read_table(tmp_path / f"table.{suffix}")


def test_table_over_the_row_limit_is_rejected(generated_data_directory, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 100)
    with pytest.raises(FedasdError, match="limit of 100 rows"):
        read_dataset("behavioral", generated_data_directory / "questionnaire.csv")


@pytest.fixture
def table_directory(frame, tmp_path):
    """Write a phenotype table and two FreeSurfer tables with other row orders and id formats."""
    phenotypes = frame[["id", "class", "sex"]].assign(id=frame.id + 50000)
    phenotypes.to_csv(tmp_path / "phenotypes.csv", index=False)
    ids = [f"UCLA_1_00{person_id}" for person_id in phenotypes.id]
    for hemisphere, rows in (("lh", slice(None, None, -1)), ("rh", slice(3, None))):
        thicknesses = {f"{hemisphere}_{region}_thickness": frame.age + region for region in (10, 2)}
        measures = pd.DataFrame({f"{hemisphere}.aparc": ids, **thicknesses, "eTIV": frame.age * 7})
        measures[rows].to_csv(tmp_path / f"{hemisphere}.tsv", sep="\t", index=False)
    (tmp_path / "README.txt").write_text("Notes")
    return tmp_path


def test_tables_in_a_directory_are_joined_on_the_person_id(table_directory, frame):
    features = ["*_thickness", "eTIV"]
    cohort = read_dataset("behavioral", table_directory, data__features=features).cohort
    assert cohort.layout.names[:2] == ("lh_2_thickness", "lh_10_thickness")
    expected = np.column_stack([frame.age + 2, frame.age + 10] * 2 + [frame.age * 7]).astype(float)
    expected[:3, 2:4] = np.nan
    np.testing.assert_equal(cohort.features, expected)
    np.testing.assert_equal(cohort.outcome, frame["class"].to_numpy())


def test_persons_missing_from_the_feature_table_are_excluded(table_directory):
    dataset = read_dataset("behavioral", table_directory, data__features=["rh_*", "sex"])
    expected = {"not in the table of features": ["50001", "50002", "50003"]}
    assert dataset.get_excluded_ids() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,class\n50001,1\n50002,0\n", "both have a label"),
        ("id,x\n50001,1\n50001,2\n", "line 3, column 'id': this person has two rows"),
        ("id,x\nother,1\n", "none of the ids"),
        ("id,eTIV\n50001,1\n", "could both be 'eTIV'"),
    ],
)
def test_ambiguous_or_empty_join_is_rejected(content, message, table_directory):
    (table_directory / "extra.csv").write_text(content)
    with pytest.raises(FedasdError, match=message):
        read_dataset("behavioral", table_directory, data__features=["lh_*", "eTIV"])
