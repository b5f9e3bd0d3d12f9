import bz2
import io
import threading
import zipfile
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import nibabel
import numpy as np
import pandas as pd
import pytest
from nilearn import datasets

from fedasd import FedasdError
from fedasd.data import fetch
from tests.consortium import find_free_port
from tests.support import read_dataset


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `files` by name on loopback, truncating each response body to `max_body_bytes`."""
    monkeypatch.setenv("FEDASD_CACHE", str(tmp_path / "cache"))
    state = SimpleNamespace(files={}, request_count=0, max_body_bytes=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            state.request_count += 1
            body = state.files[self.path.rpartition("/")[2]]
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: state.max_body_bytes])

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, daemon=True).start()
        state.url = f"http://127.0.0.1:{http_server.server_port}"
        yield state
        http_server.shutdown()


def test_truncated_download_is_discarded_and_complete_download_is_reused(server, tmp_path):
    content = np.random.default_rng(0).bytes(50_000)
    server.files["model.bz2"], server.max_body_bytes = bz2.compress(content), 20_000
    download = fetch.Download(f"{server.url}/model.bz2", "model", sha256(content).hexdigest())
    with pytest.raises(FedasdError, match="try again"):
        fetch.fetch_file(download, tmp_path)
    server.max_body_bytes = None
    for _ in range(2):
        fetch.fetch_file(download, tmp_path)
    assert server.request_count == 2
    assert (tmp_path / "model").read_bytes() == content


def test_download_with_wrong_checksum_is_discarded(server, tmp_path):
    server.files["model.bz2"] = bz2.compress(b"content")
    with pytest.raises(FedasdError, match="checksum"):
        fetch.fetch_file(fetch.Download(f"{server.url}/model.bz2", "model", "0" * 64), tmp_path)
    assert not list(tmp_path.glob("model*"))


def test_connection_failure_raises_fedasd_error(tmp_path):
    download = fetch.Download(f"http://127.0.0.1:{find_free_port()}/a.zip", "a", "")
    with pytest.raises(FedasdError, match="cannot be fetched"):
        fetch.fetch_file(download, tmp_path)


def test_uci_archive_with_crlf_line_ends_passes_the_checksum(
    server, public_data_directory, tmp_path
):
    archive_path = public_data_directory / "published/uci/autism+screening+adult.zip"
    server.files["adult.zip"] = archive_path.read_bytes()
    download = replace(fetch.DOWNLOADS["screening"][0], url=f"{server.url}/adult.zip")
    for _ in range(2):
        fetch.fetch_file(download, tmp_path)
    assert server.request_count == 1
    assert b"\r\n" in (tmp_path / download.name).read_bytes()
    assert len(read_dataset("behavioral", tmp_path / download.name).cohort) == 704


def test_fetched_screening_data_is_the_default_input(server, public_data_directory, monkeypatch):
    local_downloads = []
    for download in fetch.DOWNLOADS["screening"]:
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.write(public_data_directory / "screening" / download.name, download.name)
        server.files[f"{download.name}.zip"] = buffer.getvalue()
        local_downloads.append(replace(download, url=f"{server.url}/{download.name}.zip"))
    monkeypatch.setitem(fetch.DOWNLOADS, "screening", local_downloads)
    with pytest.raises(FedasdError, match="fetch screening"):
        read_dataset("behavioral", None)
    fetch.fetch_dataset("screening")
    assert len(read_dataset("behavioral", None).cohort) == 704


def test_fetch_abide_downloads_the_low_motion_scans_and_retries_the_atlas(
    server, public_data_directory, monkeypatch
):
    abide_directory = public_data_directory / "abide"
    phenotype_path = next(abide_directory.glob("Phenotypic*"))
    scan_paths = {path.name.split("_")[-3]: path for path in abide_directory.rglob("*.1D")}

    class ScanFileMap(dict):
        def __missing__(self, name):
            return scan_paths[name.split("_")[-3]].read_bytes()

    def raise_connection_error(**_):
        raise ConnectionError

    phenotype_lines = phenotype_path.read_bytes().splitlines(keepends=True)[:101]
    phenotypes = pd.read_csv(phenotype_path, nrows=100)
    expected_count = len(phenotypes.query("func_mean_fd < 0.2 and FILE_ID != 'no_filename'"))
    server.files = ScanFileMap({phenotype_path.name: b"".join(phenotype_lines)})
    monkeypatch.setattr(
        datasets, "fetch_abide_pcp", partial(datasets.fetch_abide_pcp, url=server.url, verbose=0)
    )
    monkeypatch.setattr(datasets, "fetch_atlas_aal", raise_connection_error)
    assert "shown by their codes" in fetch.fetch_dataset("abide")[1]
    assert len(read_dataset("abide", None).drop_excluded_rows().cohort) == expected_count

    volume = np.repeat([0, 2001, 2002], 1000).reshape(30, 10, 10).astype(np.int32)
    atlas = SimpleNamespace(
        maps=nibabel.Nifti1Image(volume, np.eye(4)), indices=["2001", "2002"], labels=["L", "R"]
    )
    monkeypatch.setattr(datasets, "fetch_atlas_aal", lambda **_: atlas)
    fetch.fetch_dataset("abide")
    regions_path = fetch.find_downloaded_data("fmri") / "regions.csv"
    assert regions_path.read_text().splitlines()[1].startswith("2001,L,")


def test_fetch_abide_accepts_only_published_atlases(server, monkeypatch):
    recorded_arguments = {}

    def record_arguments(**arguments):
        recorded_arguments.update(arguments)
        arguments["data_dir"].mkdir()

    monkeypatch.setattr(datasets, "fetch_abide_pcp", record_arguments)
    assert "data.atlas=cc200" in fetch.fetch_dataset("abide", "CC200")[1]
    assert recorded_arguments["derivatives"] == ["rois_cc200"]
    assert fetch.find_downloaded_data("fmri") == recorded_arguments["data_dir"]
    with pytest.raises(FedasdError, match="one of aal, cc200"):
        fetch.fetch_dataset("abide", "cc300")
