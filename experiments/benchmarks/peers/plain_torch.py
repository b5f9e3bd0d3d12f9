"""Train on the pooled rows in plain PyTorch, on all cores."""

import time

import torch

from experiments.benchmarks.peers import task

model, timestamps = task.build_model(), []
optimizer = task.build_optimizer(model.parameters())
for _ in range(task.load_settings()["rounds"]):
    task.train_model(
        model,
        optimizer,
        *(torch.from_numpy(task.load_arrays()[name]) for name in ("train", "train_labels")),
    )
    timestamps.append(time.perf_counter())
task.print_results(model, timestamps)
