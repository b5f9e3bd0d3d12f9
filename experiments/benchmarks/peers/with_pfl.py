"""Run FedAvg following pfl's introduction, with the rows already on the device.

The argument `fused` selects PyTorch's fused optimizer, and `compiled` applies `torch.compile`.
"""

import sys
import time
from functools import partial

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel

from experiments.benchmarks.peers import task


class TimestampCallback(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        if task.DEVICE == "cuda":
            torch.cuda.synchronize()
        timestamps.append(time.perf_counter())
        return False, Metrics()


settings, network, timestamps = task.load_settings(), task.build_model(), []
torch.backends.cudnn.benchmark = True
compute_loss = partial(task.compute_loss, network.to(task.DEVICE).train())
network.loss = torch.compile(compute_loss) if "compiled" in sys.argv else compute_loss
build_optimizer = (
    partial(task.build_optimizer, fused=True) if "fused" in sys.argv else task.build_optimizer
)
network.metrics = torch.no_grad()(
    lambda features, labels: {
        "loss": Weighted(task.compute_loss(network, features, labels).item(), 1)
    }
)
users = {
    client: list(rows)
    for client in range(settings["clients"])
    if len((rows := task.load_client_rows(client))[1])
}
data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", list(users)))
FederatedAveraging().run(
    NNAlgorithmParams(
        settings["rounds"],
        evaluation_frequency=settings["rounds"],
        train_cohort_size=len(users),
        val_cohort_size=0,
    ),
    SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(network, build_optimizer, torch.optim.SGD(network.parameters(), lr=1.0)),
    NNTrainHyperParams(
        local_batch_size=settings["batch"] or None,
        local_num_epochs=settings["epochs"],
        local_learning_rate=settings["rate"],
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[TimestampCallback()],
    send_metrics_to_platform=False,
)
task.print_results(network, timestamps)
