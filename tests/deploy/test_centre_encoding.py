"""The text encoding in a deployed centre's own mapping."""

import pytest

from fedasd import FedasdError
from fedasd.deploy.centre.store import CentreStore
from tests.data.test_text_encodings import FEATURES, write_answers


def test_deployed_centre_decodes_with_its_own_mapping(consortium, tmp_path):
    settings = {"data.features": FEATURES, "data.categories": {"answer": ["No", "Sì"]}}
    path = write_answers(tmp_path / "answers.csv", "cp1252")
    consortium.accept_study(
        "behavioral", {"a": write_answers(tmp_path / "a.csv", "utf-8")}, settings
    )
    store = CentreStore(consortium.directory / "a")

    def read_centre_features(**mapping):
        entry = store.settings.accept[0].model_copy(update={"data": str(path), **mapping})
        request = store.resolve_proposal(store.build_accept_proposal(entry))
        _, dataset = next(iter(store.prepare_study(request).points.values()))
        return dataset.cohort.features

    with pytest.raises(FedasdError, match="text_encoding in this centre's mapping"):
        read_centre_features()
    assert read_centre_features(text_encoding="cp1252")[:, 1].tolist() == [1, 0, 0] * 20
