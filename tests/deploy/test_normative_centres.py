"""A normative study at real centres, whose site effects and z-scores stay with them."""

import numpy as np
import pandas as pd

import fedasd
from fedasd.deploy.centre.local_report import write_local_report
from fedasd.deploy.centre.session import CentreSession
from fedasd.deploy.transport import control_messages
from fedasd.runs.tables import convert_to_json
from tests.analyses.test_normative import SETTINGS, generate_table
from tests.consortium import Consortium
from tests.deploy.centre_data import split_table
from tests.deploy.direct import RUN_ID, load_study, run_across_centres, send_control_message


def test_centres_match_the_simulation_and_keep_their_own_z_scores(tmp_path):
    table = generate_table(450).drop(columns=["site", "truth"])
    data_paths, settings = split_table(table, tmp_path), SETTINGS | {"evaluation.folds": 2}
    (study_path := tmp_path / "norms.toml").touch()
    simulated = fedasd.run(
        study_path, data_paths, settings=settings, out=tmp_path / "run", report=False
    )
    consortium, study = (
        Consortium(tmp_path, data_paths, data_paths),
        load_study(settings, study_path),
    )
    consortium.accept_study(study_path, data_paths, settings)
    point, model = run_across_centres(tmp_path, study)

    for name in ("centiles", "calibration", "deviations"):
        actual = pd.DataFrame(convert_to_json(point["tables"][name]))
        pd.testing.assert_frame_equal(actual, simulated.table(name)[actual.columns])

    fields = {"kind": control_messages.DELIVER, "run": RUN_ID, "study": study.digest}
    send_control_message(consortium, arrays=model.arrays, cautions=[], **fields)
    (path,) = (tmp_path / "a/models").iterdir()
    delivered, data = fedasd.load_model(path), {"a": data_paths["a"]}
    assert (list(model.site_effects), list(delivered.saved_model.site_effects)) == ([], ["A"])
    z_scores = delivered.compute_predictions(data).columns["z_x0"]
    np.testing.assert_allclose(
        z_scores, simulated.model().compute_predictions(data).columns["z_x0"]
    )

    session = CentreSession.open_run(tmp_path / "a", RUN_ID, study.digest)
    persons_path = write_local_report(session, simulated.record).with_name("persons.csv")
    persons = pd.read_csv(persons_path)
    assert persons_path.stat().st_mode & 0o777 == 0o600
    assert persons.id.tolist() == table.id[::3].tolist()
    assert 0.9 < persons.z_x0.corr(pd.Series(z_scores)) < 0.9999  # each came from its fold's model
