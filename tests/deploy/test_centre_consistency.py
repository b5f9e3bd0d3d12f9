"""Real centres with exact sums stop a run for reversed labels or another unit."""

import pandas as pd
import pytest
import tomlkit

from fedasd.errors import RequestRejectedError
from tests.deploy.direct import OTHER_RUN_ID, load_study, run_across_centres

SETTINGS = {"analysis.kind": "associate", "data.features": ["A*", "age"], "data.age_unit": "years"}


@pytest.mark.parametrize(("column", "message"), [("class", "reversed"), ("age", "another unit")])
def test_faulty_centre_stops_the_run_until_it_confirms(consortium, tmp_path, column, message):
    frame = pd.read_csv(path := consortium.data_paths["c"])
    frame[column] = 1 - frame[column] if column == "class" else frame[column] / 100
    frame.to_csv(path, index=False)
    (study_path := tmp_path / "study.toml").write_text('data.kind = "questionnaire"')
    study = load_study(SETTINGS, study_path)
    consortium.accept_study(study_path, consortium.data_paths, SETTINGS)
    with pytest.raises(RequestRejectedError, match=f"'{column}'.*{message}"):
        run_across_centres(consortium.directory, study)

    document = tomlkit.parse((settings_path := consortium.directory / "c/centre.toml").read_text())
    document["accept"][0]["confirmed"] = [column]
    settings_path.write_text(tomlkit.dumps(document))
    for name in consortium.centre_names:
        consortium.approve_study(name)
    record, _ = run_across_centres(consortium.directory, study, run_id=OTHER_RUN_ID)
    assert record["tables"]["associations"]
