"""Fixtures and hooks for the whole test suite."""

import gc
import os
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

import fedasd
from fedasd.data import generated
from fedasd.data.faces.face_cache import LANDMARK_MODEL_FILE_NAME
from tests.support import read_code_blocks, to_dotted_keys

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")

# Path prefixes, in execution order. Each xdist worker runs whole files, so a slow file that
# started last would leave the other workers idle.
SLOW_TEST_PREFIXES = (
    *("tests/engines/", "tests/deploy/", "tests/cli/", "tests/conformance/", "tests/test_"),
    *("tests/training/", "tests/federation/", "tests/runs/", "tests/analyses/"),
)


def pytest_collection_modifyitems(items):
    """Run the slow files first, preserving the order within each file."""
    items.sort(
        key=lambda item: [not item.nodeid.startswith(prefix) for prefix in SLOW_TEST_PREFIXES]
    )


def pytest_collection_finish():
    """Exclude the imported modules' objects from garbage collections, and make those rarer."""
    gc.freeze()
    gc.set_threshold(100_000)  # as the command line does


@pytest.fixture(scope="module", autouse=True)
def freeze_imported_objects():
    """Also exclude later imports. A collection over PyTorch's objects takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def single_thread_pools():
    """Keep the references' idle BLAS and OpenMP threads from spinning on other workers' cores."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDASD_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("FEDASD_LANDMARKS", raising=False)
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_worker_niceness", "0")  # at Ray's 15, other tests would starve its actors
        yield


@pytest.fixture(scope="session")
def public_data_directory():
    if not os.environ.get("FEDASD_DATA"):
        pytest.skip("FEDASD_DATA is not set to the public data directory")
    return Path(os.environ["FEDASD_DATA"]).resolve()


@pytest.fixture(scope="session")
def adult_screening_path(public_data_directory):
    return public_data_directory / "screening/Autism-Adult-Data.arff"


@pytest.fixture(scope="session")
def generated_data_directory(tmp_path_factory):
    """Return a directory with generated data for every built-in study."""
    directory = tmp_path_factory.mktemp("generated")
    generated.write_datasets(directory, person_count=160)
    return directory


@pytest.fixture(params=["cpu", "vectorized cpu", "cuda"])
def device(request, monkeypatch):
    """Yield `model.device`. "vectorized cpu" runs the GPU's code on the CPU, without graphs."""
    from fedasd.models import devices
    from fedasd.models.batched.runtime import release_runtime

    if request.param == "cuda" and devices.find_cuda_error():
        pytest.skip("needs a GPU")
    if request.param == "vectorized cpu":
        monkeypatch.setattr(devices, "is_accelerator", lambda device: True)
        monkeypatch.setattr("fedasd.models.batched.slots.MAX_SLOT_COUNT", 4)  # forces chunking
        # As on a GPU, numpy must not read a tensor implicitly.
        monkeypatch.setattr("torch.Tensor.__array__", lambda *_, **__: pytest.fail("implicit copy"))
    release_runtime()
    with devices.preserve_torch_settings():
        yield request.param.split()[-1]
    release_runtime()


@pytest.fixture
def landmark_model_path(monkeypatch):
    package_directory = Path(find_spec("face_recognition_models").origin).parent
    path = package_directory / "models" / LANDMARK_MODEL_FILE_NAME
    monkeypatch.setenv("FEDASD_LANDMARKS", str(path))
    return path


@pytest.fixture
def plugin_directory(tmp_path):
    """Return a directory with the example files of docs/extending.md."""
    directory = tmp_path / "plugins"
    directory.mkdir()
    for block in read_code_blocks("extending.md", "(?:python|toml)"):
        if block.startswith("# "):
            (directory / block.split()[1]).write_text(block)
    return directory


@pytest.fixture
def run_study(tmp_path):
    """Return a wrapper of `fedasd.run` that defaults to a new output directory and no baselines.

    Extra keywords are settings, such as `training__rounds=3`. The value None unsets a setting.
    """
    run_numbers = count()

    def run_with_defaults(
        study,
        data,
        clients=None,
        engine="embedded",
        report=False,
        out=None,
        plugins=None,
        workers=1,
        **settings,
    ):
        settings = {"evaluation.baselines": []} | to_dotted_keys(settings)
        settings = {key: value for key, value in settings.items() if value is not None}
        options = {"clients": clients, "engine": engine, "report": report, "plugins": plugins}
        out = out or tmp_path / f"run-{next(run_numbers)}"
        return fedasd.run(study, data, settings=settings, out=out, workers=workers, **options)

    return run_with_defaults
