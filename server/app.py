"""The ServerApp of `flwr run .`. README.md in this directory leads to FedAvg and the metrics."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import fedasd
from fedasd.cli.flower_config import RunConfig
from fedasd.cli.summaries import print_run_summary
from fedasd.engines.flower import FlowerEngine

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Train and evaluate the study for each client count, and plot the accuracy."""
    config = RunConfig.from_mapping(context.run_config)

    # For each client count, `fedasd.run` partitions the rows, and the engine assigns the clients
    # to the nodes of `grid`. Each round is then one message to every node, and a sum of replies.
    with FlowerEngine(grid, context.run_id) as engine, config.open_data() as data_paths:
        run = fedasd.run(
            config.study,
            data_paths,
            clients=config.clients,
            engine=engine,
            settings=config.settings,  # includes num-server-rounds, as training.rounds
            plugins=config.plugin_paths,
            out=config.output_directory,
            report=config.has_report,
        )

    print_run_summary(run)
    for path in run.folder.resolve().glob("figures/accuracy_vs_*.png"):
        print(f"Accuracy plot: {path}")
