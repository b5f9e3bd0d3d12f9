"""The run config of `flwr run .`, and the READMEs beside its two apps."""

import re
import tomllib

import pytest

from fedasd import FedasdError
from fedasd.cli.flower_config import RunConfig
from tests.support import ROOT

DEFAULT_VALUES = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"][
    "config"
]


def test_default_config_overrides_no_setting_of_the_study():
    config = RunConfig.from_mapping(DEFAULT_VALUES)
    assert (config.settings, config.clients) == ({}, None)


def test_data_paths_may_have_centre_names_and_equals_signs(tmp_path):
    paths = [f"north={tmp_path}/a=1.csv", f"{tmp_path}/b=2.csv"]
    assert RunConfig.from_mapping(DEFAULT_VALUES | {"data": ";".join(paths)}).data_paths == paths


@pytest.mark.parametrize("key", ["study", "data", "plugins", "out"])
def test_relative_path_is_rejected(key):
    with pytest.raises(FedasdError, match=f"{key}='relative': expected an absolute path"):
        RunConfig.from_mapping(DEFAULT_VALUES | {key: "relative"})


def test_round_count_in_two_keys_is_rejected():
    values = DEFAULT_VALUES | {"num-server-rounds": 2, "set": "training.rounds=3"}
    with pytest.raises(FedasdError, match=r"both specify training\.rounds"):
        RunConfig.from_mapping(values)


@pytest.mark.parametrize("directory_name", ["clients", "server"])
def test_readme_links_to_existing_definitions(directory_name):
    directory = ROOT / directory_name
    links = re.findall(r"\[`(\w+)`\]\(([\w./]+\.py)\)", (directory / "README.md").read_text())
    assert links
    for name, path in links:
        assert re.search(rf"\b(def|class) {name}\b", (directory / path).read_text()), name
