"""Run full-batch DP-SGD on the pooled rows, following Opacus's tutorials, on all cores."""

import time

import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer

from experiments.benchmarks.peers import task

PHYSICAL_BATCH_SIZE = 128
features, labels = (
    torch.from_numpy(task.load_arrays()[name]) for name in ("train", "train_labels")
)
network, timestamps, privacy = task.build_model(), [], task.load_settings()["privacy"]
for layer in network.modules():
    if isinstance(layer, torch.nn.ReLU):
        layer.inplace = False  # Opacus's hooks do not allow it
model = GradSampleModule(network)
optimizer = DPOptimizer(
    torch.optim.Adam(model.parameters(), lr=privacy["rate"]),
    noise_multiplier=task.load_settings()["noise"],
    max_grad_norm=1.0,
    expected_batch_size=len(labels),
)
batches = torch.arange(len(labels)).split(PHYSICAL_BATCH_SIZE)
for _ in range(privacy["steps"]):
    for batch in batches:
        optimizer.signal_skip_step(batch is not batches[-1])  # as BatchMemoryManager does
        task.compute_loss(model, features[batch], labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    timestamps.append(time.perf_counter())
task.print_results(model, timestamps)
