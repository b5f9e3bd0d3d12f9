"""Write the tables and figures that compare the reproduced and the published results."""

import json

import pandas as pd

from fedasd import Run
from fedasd.analyses.document import format_interval
from fedasd.analyses.prediction.arms import ARMS
from fedasd.analyses.prediction.presentation.sweep_figures import (
    compute_panels_size,
    group_panels,
    plot_panels,
)
from fedasd.analyses.sweeps import CLIENTS_KEY, group_replicates
from fedasd.families.metrics import ACCURACY
from fedasd.report.style import open_figure

# Shamseddine, Otoum and Mourad: accuracy at 3, 10 and 50 clients; then pooled, 80/20 and 8 folds.
PUBLISHED_ACCURACY_BY_CLIENTS = {
    "behavioral": (0.70, 0.51, 0.48),
    "facial": (0.60, 0.53, 0.50),
    "merged": (0.63, 0.52, 0.50),
}
PUBLISHED_POOLED_ACCURACY = {
    "pooled": (0.65, 0.6525),
    "tree": (0.62, 0.636),
    "knn": (0.58, 0.59),
    "mlp": (0.50, 0.485),
}
# Khan and Shang: accuracy at each site after training on NYU, under the paper's own site names.
PUBLISHED_ACCURACY_BY_SITE = {
    "CALTECH": 0.716,
    "KKI": 0.754,
    "LEUVEN": 0.732,
    "MAX_MUN": 0.669,
    "OHSU": 0.600,
    "OLIN": 0.760,
    "PITT": 0.730,
    "SBL": 0.650,
    "SDSU": 0.796,
    "STANFORD": 0.700,
    "TRINITY": 0.740,
    "UCLA": 0.785,
    "UM": 0.759,
    "USM": 0.881,
    "YALE": 0.811,
}
INTERVAL_METRICS = ("accuracy", "auc")


def format_markdown_table(frame):
    lines = [frame.columns, ["---"] * frame.shape[1], *frame.round(3).itertuples(index=False)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def summarize_run(run):
    """Return one row per point and arm, with means over seeds and the first seed's intervals."""
    results = run.results
    auc_differences = [
        estimates["lead"]["auc"]
        for point in run.record["points"]
        for estimates in point["arms"].values()
    ]
    federated = results.query("arm == 'federated'")
    setting_keys = ["clients", "method", "model", *(key for key in results if "." in key)]
    keys = [*(key for key in setting_keys if federated[key].nunique() > 1), "arm"]
    rows = []
    for values, group in results.assign(auc_difference=auc_differences).groupby(keys, sort=False):
        first, row = group.iloc[0], dict(zip(keys, values, strict=True))
        row |= {
            name: format_interval([first[name], first[f"{name}_low"], first[f"{name}_high"]])
            for name in INTERVAL_METRICS
        }
        row |= {f"mean {name}": group[name].mean() for name in INTERVAL_METRICS if len(group) > 1}
        row |= {name: group[name].mean() for name in ("sensitivity", "specificity", "precision")}
        row |= {"n": first.n, "exchanges": group.exchanges.max()}
        row["federated lead in auc"] = (
            "" if first.arm == "federated" else format_interval(first.auc_difference, signed=True)
        )
        rows.append(row)
    return pd.DataFrame(rows)


def format_run_section(name, run):
    points = run.record["points"]
    warnings = dict.fromkeys(text for point in points for text in point["cautions"])
    paragraphs = [f"## {name}", format_markdown_table(summarize_run(run)), *warnings]
    if augmentation := points[0]["augmentation"]:
        paragraphs.append(f"Generated rows: {augmentation}")
    return "\n\n".join(paragraphs)


def plot_accuracy_by_clients(runs, model, path):
    """Plot the first paper's `model`, with the published and the default preprocessing."""
    points_by_title = {
        "Prepared as published": runs[f"first-paper/{model}-published"].record["points"],
        "Our defaults": runs[f"first-paper/{model}-default"].record["points"],
    }
    panels = {
        f"{title}: {name}".rstrip(": "): series
        for title, points in points_by_title.items()
        for name, series in group_panels(group_replicates(points), CLIENTS_KEY).items()
    }
    warnings = [text for points in points_by_title.values() for text in points[0]["cautions"]]
    with open_figure(path, warnings, *compute_panels_size(len(panels))) as figure:
        axes, *_ = plot_panels(panels, CLIENTS_KEY, ACCURACY, figure.add_subplot())
        if model == "behavioral":  # the paper's other models used different photos
            published = PUBLISHED_ACCURACY_BY_CLIENTS[model]
            axes.plot(published, "x:", color="#7F7F7F")
            axes.set_ylim(bottom=0.45)
            axes.annotate("the paper", (2.1, published[-1]), color="#7F7F7F", va="center")


def plot_accuracy_by_generated_rows(results, path):
    errors = [results.accuracy - results.accuracy_low, results.accuracy_high - results.accuracy]
    with open_figure(path, []) as figure:
        axes = figure.add_subplot(xlabel="Generated people", ylabel="Accuracy, with 95% interval")
        row_counts = results["augment.samples"]
        axes.errorbar(row_counts, results.accuracy, errors, marker="o", color="#0072B2", capsize=3)


def tabulate_accuracy_by_site(site_results):
    """Return each site's accuracy for each ablation and in the second paper."""
    accuracy = site_results.pivot(index="site", columns=["model", "arm"], values="accuracy")
    return pd.DataFrame(
        {
            "whole method": accuracy["gannet", "federated"],
            "GAN, plain network": accuracy["mlp", "federated"],
            "attention, no GAN": accuracy["gannet", "unaugmented"],
            "the paper": PUBLISHED_ACCURACY_BY_SITE,
        }
    )


def plot_accuracy_by_site(table, path):
    with open_figure(path, [], height=6) as figure:
        axes = figure.add_subplot(xlabel="Accuracy after training on NYU")
        for label, arm in zip(table, ARMS.values(), strict=False):
            axes.plot(table[label], table.index, arm.marker, color=arm.colour, label=label)
        figure.legend(loc="outside upper center", ncols=4)


def write_summary(output_directory, run_names):
    """Write summary.md and figures/ from the finished runs in `output_directory`."""
    runs = {name: Run(output_directory / name) for name in run_names}
    site_results = runs["second-paper/ablation-by-site"].sites
    site_table = tabulate_accuracy_by_site(site_results)

    figure_directory = output_directory / "figures"
    for model in PUBLISHED_ACCURACY_BY_CLIENTS:
        plot_accuracy_by_clients(runs, model, figure_directory / model)
    plot_accuracy_by_generated_rows(
        runs["second-paper/generated-people"].results, figure_directory / "generated_people"
    )
    plot_accuracy_by_site(site_table, figure_directory / "by_site")

    site_table.insert(0, "n", site_results.groupby("site").n.first())
    published = PUBLISHED_ACCURACY_BY_CLIENTS | PUBLISHED_POOLED_ACCURACY
    leakage_table = pd.DataFrame(json.loads((output_directory / "leak.json").read_text()))
    paragraphs = [
        *(format_run_section(name, run) for name, run in runs.items()),
        "## The first paper's figures",
        "\n".join(f"- {name}: {list(values)}" for name, values in published.items()),
        "## By site, trained on NYU",
        format_markdown_table(site_table.reset_index(names="site")),
        "## A GAN fitted before the split",
        format_markdown_table(leakage_table),
    ]
    (output_directory / "summary.md").write_text("\n\n".join(paragraphs) + "\n")
