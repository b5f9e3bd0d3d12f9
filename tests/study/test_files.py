import pytest

from fedasd import FedasdError
from fedasd.study import files
from tests.support import read_dataset

SITE_PARTITION = ("sites", "sites")


@pytest.mark.parametrize(
    ("study", "clients", "overrides", "expected"),
    [
        ("behavioral", None, {}, [(3, "iid"), (10, "iid"), (50, "iid")]),
        ("behavioral", "4", {"federation.partition": "dirichlet"}, [(4, "dirichlet")]),
        ("behavioral", None, {"data.site": "centre"}, [SITE_PARTITION]),
        ("behavioral", None, {"federation.partition": "sites"}, [SITE_PARTITION]),
        ("abide", None, {}, [SITE_PARTITION]),
        ("abide", "2,sites", {}, [(2, "iid"), SITE_PARTITION]),
        (
            "abide",
            "sites,10",
            {"federation.partition": "dirichlet"},
            [SITE_PARTITION, (10, "dirichlet")],
        ),
    ],
)
def test_clients_and_partition_have_consistent_defaults(study, clients, overrides, expected):
    points = files.load_sweep(study, overrides, clients).points
    federations = [point.federation for point in points if point.training.method == "exact"]
    assert [(federation.clients, federation.partition) for federation in federations] == expected


def test_override_is_parsed_as_toml_or_text_and_replaces_a_swept_list():
    overrides = files.parse_overrides(
        ["training.method=fedprox", "seed=3", "data.features=[a,b]", "sweep.training.rate=[1,2]"]
    )
    points = files.load_sweep("behavioral", overrides, 3).points
    assert [
        (point.training.method, point.seed, point.data.features, point.training.rate)
        for point in points
    ] == [("fedprox", 3, ("a", "b"), 1), ("fedprox", 3, ("a", "b"), 2)]


def test_swept_list_is_parsed_without_quotes():
    overrides = files.parse_overrides(["training.method=[fedavg, scaffold]"])
    points = files.load_sweep("behavioral", overrides, 3).points
    assert [point.training.method for point in points] == ["fedavg", "scaffold"]
    assert [point.training.server_rate for point in points] == [0.5, 1]


@pytest.mark.parametrize(
    ("study", "settings", "expected"),
    [
        ("behavioral", {}, 0.01),
        ("abide", {}, 0.001),
        ("abide", {"training.proximal": 0.5}, 0.5),
        ("abide-attention", {}, 0.01),
    ],
)
def test_default_proximal_term_is_smaller_for_a_linear_model_on_fmri(study, settings, expected):
    overrides = {"training.method": "fedprox"} | settings
    assert files.load_sweep(study, overrides).points[0].training.proximal == expected


@pytest.mark.parametrize(
    ("study", "key", "value"),
    [
        ("abide", "data.gaps", "drop"),
        ("abide", "training.rounds", 5),
        ("abide", "data.matrix", "fisher-z"),
        ("abide", "data.entities.task", "rest"),
        ("abide", "data.atlas", "cc200"),
        ("behavioral", "federation.alpha", 0.5),
        ("behavioral", "sweep.federation.alpha", [0.1, 1]),
        ("behavioral", "data.size", 32),
        ("behavioral", "model.dropout", 0.2),
        ("behavioral", "training.proximal", 1),
        ("behavioral", "augment.epochs", 5),
        ("behavioral", "evaluation.train_site", "north"),
    ],
)
def test_inapplicable_override_is_rejected(study, key, value, generated_data_directory):
    data_path = generated_data_directory / ("fmri" if study == "abide" else "questionnaire.csv")
    setting_key = ".".join(key.removeprefix("sweep.").split(".")[:2])
    with pytest.raises(FedasdError, match=f"{setting_key} has no effect"):
        read_dataset(study, data_path, **{key: value})


def test_file_setting_must_apply_to_at_least_one_point(generated_data_directory, tmp_path):
    study_path, data_path = tmp_path / "custom.toml", generated_data_directory / "questionnaire.csv"
    content = "[federation]\nalpha = 0.1\n[training]\nrounds = 20\n"
    study_path.write_text(content)
    with pytest.raises(FedasdError, match=r"custom\.toml: federation\.alpha has no effect"):
        read_dataset(study_path, data_path)
    study_path.write_text(content + '[sweep]\n"federation.partition" = ["iid", "dirichlet"]\n')
    assert read_dataset(study_path, data_path).usable_mask.all()
    assert read_dataset(study_path, data_path, federation__partition="iid").usable_mask.all()
