"""Print measurements as rows of a Markdown table."""

COLUMN_COUNT = 5


def print_row(*cells):
    padding = [""] * (COLUMN_COUNT - len(cells))
    print(f"| {' | '.join([*cells, *padding])} |", flush=True)


def get_seconds(measurement, per_round=False):
    return measurement.results["round"] if per_round else measurement.seconds


def format_cost(measurement, per_round=False):
    """Format the duration, and the peak memory if it was measured."""
    memory = f", {measurement.gigabytes:.2f} GB" if measurement.gigabytes else ""
    return f"{get_seconds(measurement, per_round):.3g} s{memory}"


def print_comparison(title, measurement, peer_name, peer, per_round=False, quality_key="accuracy"):
    """Print the costs and `quality_key` results of `measurement` and `peer`, and the speedup."""
    quality, peer_quality = measurement.results[quality_key], peer.results[quality_key]
    number_format = ".4g" if quality > 1 else ".3f"
    print_row(
        title,
        format_cost(measurement, per_round),
        f"{peer_name}: {format_cost(peer, per_round)}",
        f"{quality:{number_format}} / {peer_quality:{number_format}}",
        f"{get_seconds(peer, per_round) / get_seconds(measurement, per_round):.1f}x",
    )


def print_measurement(title, measurement, per_round=False):
    print_row(title, format_cost(measurement, per_round))
