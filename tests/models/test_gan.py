"""The GAN's layers against PyTorch's, its batching, and the resumption of long fits."""

from functools import partial

import numpy as np
import pytest
import torch

from fedasd import storage
from fedasd.models.batched.runtime import release_runtime
from fedasd.models.gan.generation import GanRequest, generate_rows
from fedasd.models.gan.networks import SpectralLinear
from fedasd.models.gan.training import GanTrainer
from fedasd.study import Study
from tests.support import assert_runs_equal


def make_requests():
    rng, sizes = np.random.default_rng(0), [24, 70, 150]
    return [
        GanRequest(rng.standard_normal((size, 40)), np.arange(size) % 2, 30, seed)
        for seed, size in enumerate(sizes)
    ]


def make_study(device):
    return Study(augment={"epochs": 3, "components": 32, "scale": 0.005}, model={"device": device})


def test_spectral_linear_equals_pytorchs_spectral_norm():
    layer, reference = SpectralLinear(7, 5), torch.nn.utils.spectral_norm(torch.nn.Linear(7, 5))
    reference.weight_orig.data, reference.bias.data = layer.weight.data, layer.bias.data
    reference.weight_u.copy_(layer.left_vector)
    for inputs in torch.randn(3, 4, 7):
        outputs, expected = layer(inputs), reference(inputs)
        torch.testing.assert_close(outputs, expected)
        torch.testing.assert_close(
            torch.autograd.grad(outputs.square().sum(), layer.weight),
            torch.autograd.grad(expected.square().sum(), reference.weight_orig),
        )


def test_batched_gans_are_bitwise_equal_to_single_gans_and_close_to_the_cpu(device):
    requests, study = make_requests(), make_study(device)
    batched_results = generate_rows(study, requests)
    for request, result in zip(requests, batched_results, strict=True):
        assert np.array_equal(result.rows, generate_rows(study, [request])[0].rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedasd.models.devices.is_accelerator", lambda device: False)
        release_runtime()
        for result, expected in zip(
            batched_results, generate_rows(make_study("cpu"), requests), strict=True
        ):
            np.testing.assert_allclose(result.rows, expected.rows, atol=0.01)


def test_trainer_is_reused_for_equal_settings_without_changing_the_result(device, monkeypatch):
    requests, study = make_requests(), make_study(device)
    (expected,) = generate_rows(study, requests[:1])
    monkeypatch.setattr(GanTrainer, "__init__", lambda *_: pytest.fail("the trainer was rebuilt"))
    generate_rows(study, requests[1:])
    assert np.array_equal(generate_rows(study, requests[:1])[0].rows, expected.rows)


@pytest.fixture
def interrupt_after(monkeypatch):
    """Make every checkpoint due. `interrupt_after(n)` raises at the checkpoint after the n-th."""
    monkeypatch.setattr(storage.FitCheckpoint, "is_due", lambda self: True)
    put, put_counts = storage.FitCheckpoint.put, []

    def install_interrupt(limit):
        put_counts.append(0)

        def put_or_interrupt(self, key, arrays):
            if put_counts[-1] == limit:
                raise KeyboardInterrupt
            put_counts[-1] += 1
            put(self, key, arrays)

        monkeypatch.setattr(storage.FitCheckpoint, "put", put_or_interrupt)
        return put_counts

    return install_interrupt


@pytest.mark.parametrize("step_count", [2, 7, 10, 14])
def test_interrupted_gan_resumes_at_its_step_with_a_bitwise_equal_result(
    step_count, device, interrupt_after, tmp_path
):
    requests, study = make_requests()[1:], make_study(device)
    store = storage.DirectoryStore(tmp_path)
    interrupt_after(None)
    expected = generate_rows(study, requests)
    interrupt_after(step_count)
    with pytest.raises(KeyboardInterrupt):
        generate_rows(study, requests, store)
    put_counts = interrupt_after(None)
    for _ in range(2):  # the second attempt finds the result, and takes no step
        for result, reference in zip(generate_rows(study, requests, store), expected, strict=True):
            assert np.array_equal(result.rows, reference.rows)
    assert put_counts[1] + put_counts[2] == put_counts[0]


def test_interrupted_run_resumes_the_pooled_fit_and_its_gan(
    run_study, generated_data_directory, interrupt_after, tmp_path
):
    settings = {"model__kind": "gannet", "training__rounds": 4, "evaluation__scheme": "holdout"}
    settings |= {"augment__samples": 40, "augment__epochs": 1, "evaluation__baselines": ["pooled"]}
    run_gan_study = partial(run_study, "abide", generated_data_directory / "fmri", 2, **settings)
    interrupt_after(None)
    expected = run_gan_study()
    interrupt_after(6)  # four steps of the pooled GAN, and two rounds
    with pytest.raises(KeyboardInterrupt):
        run_gan_study(out=tmp_path / "resumed")
    put_counts = interrupt_after(None)
    assert_runs_equal(run_gan_study(out=tmp_path / "resumed"), expected)
    assert put_counts[1] + put_counts[2] == put_counts[0]
    assert not (tmp_path / "resumed/.unfinished").exists()
