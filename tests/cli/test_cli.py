"""The study commands, run as subprocesses."""

import shutil
import subprocess
import sys
import tomllib

import pandas as pd
import pytest

from fedasd.study import files
from tests.support import run_cli


@pytest.fixture
def table(generated_data_directory):
    return pd.read_csv(generated_data_directory / "questionnaire.csv")


@pytest.fixture
def unrecognised_table(table):
    """Return the questionnaire, with item names that match no known instrument."""
    return table.rename(columns=lambda name: name.replace("A", "Frage "))


def test_demo_runs_every_built_in_study(tmp_path):
    result = run_cli("demo", "--out", tmp_path)
    assert result.returncode == 0, result.stderr
    associations = pd.read_csv(tmp_path / "abide-differences/associations.csv")
    assert associations.q.min() < 0.05 and associations.caution.str.contains("Generated").all()
    for name in set(files.list_built_in_studies()) - {"abide-differences"}:
        results = pd.read_csv(tmp_path / name / "results.csv").query("arm == 'federated'")
        assert results.auc.min() > 0.75 and results.caution.str.contains("Generated").all()
        assert (tmp_path / name / "report.html").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("behavioral --data gone.csv", "gone.csv: no such file"),
        ("behavioural --data t.csv", "Did you mean 'behavioral'"),
        ("behavioral --data t.csv --set data.label=klass", "t.csv: no column 'klass'"),
        ("behavioral --data t.csv --set training.round=3", "Did you mean 'training.rounds'"),
        (
            "behavioral --data t.csv --set training.rounds=many",
            "training.rounds: Input should be a valid integer",
        ),
        ("behavioral --data t.csv --set model.kind=cnn", "logistic regression only"),
        ("behavioral --data one.csv", "one.csv: one class only"),
        ("behavioral --data t.csv --clients 3,400", "400 clients, but only 320 rows"),
        ("behavioral --data t.csv --out t.csv", "this is a file"),
        ("t.csv --data t.csv", "not valid TOML"),
    ],
)
def test_invalid_input_gives_a_one_line_error_and_no_output(arguments, message, table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)
    table[table["class"] == 0].to_csv(tmp_path / "one.csv", index=False)
    result = run_cli("run", *arguments.split(), cwd=tmp_path)
    assert result.returncode == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert len(list(tmp_path.iterdir())) == 2


def test_init_check_run_and_predict_on_an_unrecognised_table(unrecognised_table, tmp_path):
    labels = unrecognised_table.pop("class").map({1: "ASD", 0: "Kontrolle"})
    table = unrecognised_table.assign(Gruppe=labels, Summe=range(320))
    table.to_csv(tmp_path / "data.csv", index=False, sep=";")
    commands = [
        "init custom --data data.csv",
        "check custom.toml --data data.csv",
        "run custom.toml --data data.csv --clients 3 --out run --no-report",
        "predict run data.csv --out predicted.csv",
    ]
    results = [run_cli(*command.split(), cwd=tmp_path) for command in commands]
    assert [result.stderr for result in results] == [""] * 4
    _, check_output, _, predict_output = (result.stdout for result in results)
    assert "Frage 10, age, sex=m\n" in check_output and "'Summe' is an identifier" in check_output
    assert "auc" in predict_output and "does not diagnose" in predict_output
    assert pd.read_csv(tmp_path / "predicted.csv").id.tolist() == table.id.tolist()
    overwrite_result = run_cli("predict", "run", "data.csv", "--out", "data.csv", cwd=tmp_path)
    assert "Pass a different --out" in overwrite_result.stderr


def test_excluded_photo_is_named_neither_in_stdout_nor_in_the_run_directory(
    generated_data_directory, tmp_path
):
    shutil.copytree(generated_data_directory / "photos", tmp_path / "photos")
    (tmp_path / "photos/control/kowalski.jpg").write_text("not a photo")
    options = "--set data.align=false --set training.rounds=1 --clients 3 --no-report --out run"
    result = run_cli("run", "facial", "--data", "photos", *options.split(), cwd=tmp_path)
    expected = "(unreadable photo): 0 positive, 1 negative, 0 unlabelled."
    assert expected in result.stdout
    assert "kowalski" not in result.stdout
    assert not any(b"kowalski" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


def test_logistic_study_imports_neither_torch_nor_ray(generated_data_directory, tmp_path):
    statement = "fedasd.run('behavioral', sys.argv[1], clients=3, report=False)"
    code = f"import fedasd, sys; {statement}; print(*sys.modules)"
    command = [sys.executable, "-c", code, generated_data_directory / "questionnaire.csv"]
    module_names = subprocess.check_output(command, cwd=tmp_path, text=True).split()
    assert not {"torch", "ray", "sklearn", "matplotlib"} & set(module_names)


def test_check_does_not_import_flower(generated_data_directory):
    data_path = generated_data_directory / "questionnaire.csv"
    command = [sys.executable, "-X", "importtime", "-m", "fedasd", "check", "behavioral"]
    result = subprocess.run([*command, "--data", data_path], capture_output=True, text=True)
    assert result.returncode == 0
    assert "fedasd.cohort" in result.stderr
    assert "flwr" not in result.stderr


def test_init_records_its_guesses_and_keeps_centres_as_clients(unrecognised_table, tmp_path):
    table = unrecognised_table.assign(
        id=None,
        subjectkey=[f"k{index // 2}" for index in unrecognised_table.index],
        iq=(unrecognised_table.age + 70).mask(unrecognised_table.index == 5, 999),
        age=12 + unrecognised_table.index % 25,
    )
    table = pd.concat([table, *[table.sex.rename("Complete?")] * 2], axis=1)
    table[:160].to_csv(tmp_path / "north.csv", index=False)
    table[160:].to_csv(tmp_path / "south.csv", index=False)
    assert run_cli("init", "custom", "--data", "north.csv", cwd=tmp_path).stderr == ""
    study_toml = (tmp_path / "custom.toml").read_text()
    assert 'Guessed: check it.\nmissing = {"iq" = ["999"]}\n' in study_toml
    data_settings = tomllib.loads(study_toml)["data"]
    assert (data_settings["id"], data_settings["age_unit"]) == ("subjectkey", "months")

    options = "--data north.csv --data south.csv --out run --no-report"
    result = run_cli("run", "custom.toml", *options.split(), cwd=tmp_path)
    assert set(pd.read_csv(tmp_path / "run/sites.csv").site) == {"north", "south"}
    lines = [line for line in result.stdout.splitlines() if line.startswith("Recognised")]
    for text in ("label 'class'", "id 'subjectkey'", "sex 'sex'", "in months", "missing code 999"):
        assert any(text in line for line in lines)


def test_init_does_not_record_an_individual_outlier(tmp_path):
    incomes = [4_731_250, *range(20_000, 79_000, 1000)]
    pd.DataFrame({"income": incomes, "class": [0, 1] * 30}).to_csv(tmp_path / "t.csv", index=False)
    arguments = ["init", "custom", "--data", "t.csv"]
    result = run_cli(*arguments, cwd=tmp_path)
    assert "line 2, column 'income'" in result.stderr and "4731250" not in result.stderr
    assert not (tmp_path / "custom.toml").exists()
    result = run_cli(*arguments, "--set", "data.ranges={income = [0, 1e7]}", cwd=tmp_path)
    assert result.returncode == 0
    assert "4731250" not in (tmp_path / "custom.toml").read_text()


def test_control_characters_in_a_filename_are_escaped(generated_data_directory, tmp_path):
    name = "a\x1b[2Jb"
    (tmp_path / f"{name}.csv").touch()
    for arguments in [
        ("check", "behavioral", "--data", tmp_path / f"{name}.csv"),
        ("init", name, "--data", generated_data_directory / "questionnaire.csv"),
        ("predict", tmp_path / name, name, "--out", "out.csv"),
        ("centre", "init", name, "--name", "a", "--coordinator", "localhost:1"),
        ("coordinator", "admit", tmp_path / f"{name}.csv", name),
    ]:
        result = run_cli(*arguments, cwd=tmp_path)
        output = result.stdout + result.stderr
        assert "\x1b" not in output and "[2Jb" in output
