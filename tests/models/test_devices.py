"""Device selection, with PyTorch's CUDA and Metal queries mocked."""

import os
from functools import partial

import pytest
import torch
from threadpoolctl import threadpool_limits

from fedasd import FedasdError
from fedasd.engines.ray_actors import ActorResources
from fedasd.models import devices
from fedasd.models.batched.local_training import LocalTrainer
from fedasd.models.resources import use_single_thread
from fedasd.study import Study

NETWORK_STUDY = Study(model={"kind": "mlp"})
NETWORK_SETTINGS = {
    "model__kind": "mlp",
    "training__method": "fedavg",
    "training__rounds": 1,
    "evaluation__folds": 2,
}


@pytest.fixture
def mock_cuda(monkeypatch):
    """Return a function that makes PyTorch report a GPU, whose kernels may fail to launch."""
    create_cpu_ones = torch.ones

    def install_mock(has_kernels):
        def create_ones(*size, device=None, **options):
            if device == "cuda" and not has_kernels:
                raise RuntimeError("CUDA error: no kernel image is available for execution")
            return create_cpu_ones(*size, device=None if device == "cuda" else device, **options)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "ones", create_ones)
        # `setenv` records the original state, so that the product's value is removed afterwards.
        monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
        monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
        devices.find_cuda_error.cache_clear()

    yield install_mock
    devices.find_cuda_error.cache_clear()


@pytest.fixture
def run_network(run_study, generated_data_directory):
    """Return a function that trains a small network for one round, with additional settings."""
    data_path = generated_data_directory / "questionnaire.csv"
    return partial(run_study, "behavioral", data_path, 3, **NETWORK_SETTINGS)


def test_auto_falls_back_to_the_cpu_with_a_note_if_the_gpu_is_unsupported(mock_cuda, run_network):
    mock_cuda(has_kernels=False)
    assert "does not support the GPU" in str(run_network().record["points"][0]["notes"])


def test_explicit_device_is_rejected_if_the_gpu_is_unsupported(mock_cuda, run_network):
    mock_cuda(has_kernels=False)
    with pytest.raises(FedasdError, match=r"model.device is 'cuda', but this build"):
        run_network(model__device="cuda")


@pytest.mark.parametrize("has_kernels", [True, False])
def test_uses_accelerator_is_true_only_for_a_usable_gpu(has_kernels, mock_cuda):
    mock_cuda(has_kernels)
    assert devices.uses_accelerator("auto") == devices.uses_accelerator("cuda") == has_kernels
    assert not devices.uses_accelerator("cpu")


def test_selecting_a_gpu_enables_determinism_and_the_flags_are_restored(mock_cuda, monkeypatch):
    mock_cuda(has_kernels=True)
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    with use_single_thread([NETWORK_STUDY]):
        assert devices.select_device("cpu").type == "cpu" and not cudnn.deterministic
        assert devices.select_device("auto").type == "cuda" and not devices.get_device_notes("auto")
        assert torch.are_deterministic_algorithms_enabled()
        assert cudnn.deterministic and not cudnn.benchmark
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert cudnn.benchmark and not torch.are_deterministic_algorithms_enabled()


def test_mps_is_accepted_only_if_it_is_available(monkeypatch):
    assert NETWORK_STUDY.replace_settings(model={"device": "mps"}).model.device == "mps"
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(FedasdError, match=r"model.device is 'mps', but PyTorch finds no Metal"):
        devices.resolve_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.resolve_device("mps").type == "mps"


def test_out_of_memory_error_names_the_settings_to_change(run_network, monkeypatch):
    def raise_out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(LocalTrainer, "train_chunk", raise_out_of_memory)
    with pytest.raises(FedasdError, match=r"out of memory. Lower model.scale"):
        run_network()


def test_ray_actor_requests_a_gpu_only_for_a_network_that_may_use_it():
    gpu_node, cpu_node = {"CPU": 8, "GPU": 1}, {"CPU": 8}
    cpu_study = NETWORK_STUDY.replace_settings(model={"device": "cpu"})
    assert ActorResources.from_studies([Study(), cpu_study], gpu_node) == ActorResources()
    assert ActorResources.from_studies([NETWORK_STUDY], cpu_node) == ActorResources()
    resources = ActorResources.from_studies([NETWORK_STUDY], gpu_node)
    assert (resources.count_actors(gpu_node), resources.count_actors(cpu_node)) == (4, 0)


def test_ray_without_a_gpu_rejects_a_study_that_requires_one():
    cuda_study = NETWORK_STUDY.replace_settings(model={"device": "cuda"})
    with pytest.raises(FedasdError, match="Ray has no GPU"):
        ActorResources.from_studies([cuda_study], {"CPU": 8})


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="needs MKL")
def test_mkl_uses_one_thread_although_only_openmp_was_limited():
    """A second study in one process starts in this state, and MKL would spin on a second core."""
    for _ in range(2):
        with devices.preserve_torch_settings():
            torch.set_num_threads(2)
            with threadpool_limits(1):
                devices.select_device("cpu")
                assert "mkl_get_max_threads() : 1" in torch.__config__.parallel_info()
