"""Run the manual's command-line examples verbatim."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd

from tests.support import read_code_blocks, run_cli


def run_shell_blocks(page, working_directory):
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.run(
        ["bash", "-ec", "".join(read_code_blocks(page, "sh"))],
        cwd=working_directory,
        env=os.environ | {"PATH": search_path},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


def test_worked_study_writes_the_documented_tables(generated_data_directory, tmp_path):
    runs_directory = tmp_path / "runs"
    shutil.copytree(generated_data_directory, runs_directory / "demo/generated")
    (tmp_path / "screen.toml").write_text(read_code_blocks("worked-study.md", "toml")[0])
    run_shell_blocks("worked-study.md", tmp_path)

    for name in ("table1", "results", "subgroups", "odds_ratios", "equation"):
        assert len(pd.read_csv(runs_directory / f"screen/{name}.csv"))
    associations = pd.read_csv(runs_directory / "screen-differences/associations.csv")
    assert (associations.estimate > 0).sum() >= 9
    sites = pd.read_csv(runs_directory / "screen-unseen/sites.csv").query("arm == 'federated'")
    assert sorted(sites.site) == ["north", "south", "west"] and sites.auc.min() > 0.7
    comparison = pd.read_csv(runs_directory / "screen-compared/comparison.csv")
    assert comparison["privacy.epsilon"].fillna(0).tolist() == [0, 1, 4]


def test_strategy_example_runs(generated_data_directory, plugin_directory):
    command = read_code_blocks("extending.md", "sh")[0].replace("\\\n", "")
    command = command.replace("runs/demo/generated", str(generated_data_directory))
    process = run_cli(*shlex.split(command)[1:], "--no-report", cwd=plugin_directory)
    assert process.stdout.count("federated") == 3, process.stderr
