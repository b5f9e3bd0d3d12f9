"""Downloads of public data and models. No other module accesses the internet."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

from fedasd.data.cache import hash_file
from fedasd.data.faces.face_cache import LANDMARK_MODEL_FILE_NAME
from fedasd.data.fmri.scan_files import REGIONS_FILE_NAME
from fedasd.data.generated import write_table
from fedasd.errors import FedasdError
from fedasd.storage import get_cache_directory

ABIDE_ATLASES = ("aal", "cc200", "cc400", "dosenbach160", "ez", "ho", "tt")
COMPLETION_MARKER_FILE = ".complete"
UCI_BASE_URL = "https://archive.ics.uci.edu/static/public"
MAX_MEAN_FRAMEWISE_DISPLACEMENT = 0.2  # in mm; it selects the 884 ABIDE I participants with scans


@dataclass(frozen=True)
class Download:
    """One member of a remote archive. The checksum is that of the member, not of the archive."""

    url: str  # of a zip or bz2 archive
    name: str  # of the member
    sha256: str  # for an ARFF file, with LF line ends

    def matches_checksum(self, path: Path) -> bool:
        """Return whether the file at `path` has `sha256`. UCI serves text with CRLF line ends."""
        if not self.name.endswith(".arff"):
            return hash_file(path) == self.sha256
        digest = sha256()
        with path.open("rb") as file:
            for line in file:
                digest.update(line.replace(b"\r\n", b"\n"))
        return digest.hexdigest() == self.sha256


DOWNLOADS = {
    "screening": (
        Download(
            f"{UCI_BASE_URL}/426/autism+screening+adult.zip",
            "Autism-Adult-Data.arff",
            "c183c57dab207c35eecd753d11c71270cb1873b1e185fa7f126f24fd91422329",
        ),
        Download(
            f"{UCI_BASE_URL}/420/autistic+spectrum+disorder+screening+data+for+adolescent.zip",
            "Autism-Adolescent-Data.arff",
            "eeae82392623061394f9533276a2777bf927b9f0b27fcfafa5d0750970efa281",
        ),
        Download(
            f"{UCI_BASE_URL}/419/autistic+spectrum+disorder+screening+data+for+children.zip",
            "Autism-Child-Data.arff",
            "7815b227d70db15850bd8c8ab787acbfa93adfea18756985bcb485eb51b21f86",
        ),
    ),
    "landmarks": (
        Download(
            f"http://dlib.net/files/{LANDMARK_MODEL_FILE_NAME}.bz2",
            LANDMARK_MODEL_FILE_NAME,
            "fbdc2cb80eb9aa7a758672cbfdda32ba6300efe9b6e6c7a299ff7e736b11b92f",
        ),
    ),
}
LICENCE_NOTICES = {
    "screening": "F. Thabtah, UCI Machine Learning Repository, CC BY 4.0.",
    "landmarks": "Davis King's dlib model, for non-commercial use.",
    "abide": "ABIDE I, Preprocessed Connectomes Project, CC BY-NC-SA.",
}


def find_downloaded_data(data_kind: str) -> Path:
    """Return the path of the downloaded default data for `data_kind`, or raise an error."""
    download_directory = get_cache_directory("downloads")
    adult_path = download_directory / DOWNLOADS["screening"][0].name
    abide_directory = download_directory / "abide"
    if data_kind == "questionnaire" and adult_path.exists():
        return adult_path
    marker_names = COMPLETION_MARKER_FILE, REGIONS_FILE_NAME
    if data_kind == "fmri" and any((abide_directory / name).exists() for name in marker_names):
        return abide_directory
    dataset_name = {"questionnaire": "screening", "fmri": "abide"}.get(data_kind)
    hint = f", or run `fedasd fetch {dataset_name}` first" if dataset_name else ""
    raise FedasdError(f"No data was specified. Pass --data PATH{hint}.")


def fetch_dataset(name: str, atlas: str | None = None) -> list[str]:
    """Download the missing files of the dataset `name`, and return messages for the user."""
    if name not in LICENCE_NOTICES:
        raise FedasdError(f"fetch {name}: expected one of {', '.join(LICENCE_NOTICES)}.")
    if atlas and (name != "abide" or atlas.lower() not in ABIDE_ATLASES):
        raise FedasdError(
            f"--atlas {atlas}: requires `fetch abide` and one of {', '.join(ABIDE_ATLASES)}."
        )
    output_directory, notes = get_cache_directory("downloads"), []
    if name == "abide":
        output_directory = output_directory / "abide"
        notes = _fetch_abide(output_directory, (atlas or "aal").lower())
    for download in DOWNLOADS.get(name, ()):
        fetch_file(download, output_directory)
    return [f"The files are in {output_directory}. {LICENCE_NOTICES[name]}", *notes]


def fetch_file(download: Download, output_directory: Path) -> None:
    """Download and extract one file, unless `output_directory` has a copy with its checksum."""
    import pooch

    output_path = output_directory / download.name
    if output_path.exists() and download.matches_checksum(output_path):
        return
    is_zip = download.url.endswith(".zip")
    extract_archive = pooch.Unzip() if is_zip else pooch.Decompress("bzip2", download.name)
    with TemporaryDirectory(dir=output_directory) as temporary_directory:
        archive_path = Path(temporary_directory, "archive")
        try:
            downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=2**16)
            downloader(download.url, str(archive_path), None)
        except OSError as error:
            raise FedasdError(
                f"{download.url} cannot be fetched ({type(error).__name__}). Check the internet "
                f"connection and try again, or save the file manually as {output_path}."
            ) from None
        with suppress(OSError, EOFError, BadZipFile), _disable_logger(pooch.get_logger()):
            extract_archive(str(archive_path), "download", None)
        extracted_path = next(Path(temporary_directory).rglob(download.name), None)
        if extracted_path is None or not download.matches_checksum(extracted_path):
            raise FedasdError(
                f"{download.url}: {download.name} does not match its checksum and was discarded. "
                "Retry later."
            )
        extracted_path.replace(output_path)


@contextmanager
def _disable_logger(logger: logging.Logger) -> Iterator[None]:
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _fetch_abide(output_directory: Path, atlas: str) -> list[str]:
    """Download with nilearn, which resumes and shows progress. ABIDE publishes no checksums."""
    from nilearn import datasets

    try:
        datasets.fetch_abide_pcp(
            data_dir=output_directory,
            pipeline="cpac",
            band_pass_filtering=True,
            global_signal_regression=False,
            derivatives=[f"rois_{atlas}"],
            quality_checked=False,  # nilearn's filter selects a different cohort, of 871
            func_mean_fd=(None, MAX_MEAN_FRAMEWISE_DISPLACEMENT),
        )
    except OSError:
        raise FedasdError(
            "The ABIDE server cannot be reached. Check the internet connection and rerun the "
            "command to resume the download."
        ) from None
    (output_directory / COMPLETION_MARKER_FILE).touch()
    if atlas != "aal":
        return [f"Use it with --set data.atlas={atlas}. Its regions are shown by their codes."]
    try:
        _write_aal_regions(output_directory)
    except (OSError, ValueError):
        return [
            "The AAL atlas server cannot be reached, so regions are shown by their codes. Rerun "
            "the command later to download their names."
        ]
    return []


def _write_aal_regions(output_directory: Path) -> None:
    """Write the code, name and MNI coordinates of each region of the AAL atlas."""
    from nilearn import datasets, plotting

    atlas = datasets.fetch_atlas_aal(version="SPM12", data_dir=output_directory.parent / "atlases")
    coordinates, codes = plotting.find_parcellation_cut_coords(atlas.maps, return_label_names=True)
    names = dict(zip(map(int, atlas.indices), atlas.labels, strict=True))
    columns = {"code": [int(code) for code in codes], "name": [names[int(code)] for code in codes]}
    columns |= dict(zip("xyz", coordinates.round(2).T, strict=True))
    write_table(output_directory / REGIONS_FILE_NAME, columns)
