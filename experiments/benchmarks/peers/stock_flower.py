"""Run FedAvg following Flower's PyTorch quickstart, on its Ray backend, one client per core."""

import time

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from experiments.benchmarks.peers import task

client, server = ClientApp(), ServerApp()


@client.train()
def handle_training(message, context):
    model = task.build_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    features, labels = task.load_client_rows(context.node_config["partition-id"])
    if len(labels):
        task.train_model(model, task.build_optimizer(model.parameters()), features, labels)
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}),
        reply_to=message,
    )


@server.main()
def main(grid, context):
    model, timestamps = task.build_model(), []
    strategy = FedAvg(
        fraction_evaluate=0,
        min_available_nodes=task.load_settings()["clients"],
        min_train_nodes=task.load_settings()["clients"],
    )
    result = strategy.start(
        grid,
        ArrayRecord(model.state_dict()),
        task.load_settings()["rounds"],
        evaluate_fn=lambda *_: timestamps.append(time.perf_counter()),
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    task.print_results(model, timestamps[1:])


if __name__ == "__main__":
    from flwr.simulation import run_simulation

    # `flwr run` does the same after starting a SuperLink, which takes some seconds more.
    backend = {
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
        "init_args": {"resources": {"TPU": 0}},
    }
    run_simulation(server, client, task.load_settings()["clients"], backend_config=backend)
