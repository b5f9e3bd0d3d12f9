"""A private study's guarantee and total cost, for the page, the terminal and a steward."""

from math import exp

from fedasd.analyses.document import Element, Point, Row
from fedasd.analyses.rendering import (
    SHARED_PACKAGE,
    build_point_variables,
    render_elements,
    render_text,
)
from fedasd.federation.privacy.accounting import (
    compute_max_attack_auc,
    convert_cost_to_epsilon,
    convert_epsilon_to_cost,
)
from fedasd.study import Study
from fedasd.study.settings import DEFAULT_DELTA

WEIGHT_TABLES = ("equation", "importance")  # which hold a model's weights, or their sizes


def describe_guarantee(study: Study) -> str:
    """Explain what the ε, δ and colluders of a private `study` mean for one person."""
    privacy = study.privacy
    assert privacy.epsilon
    return render_text(
        SHARED_PACKAGE,
        "guarantee.jinja",
        privacy=privacy,
        likelihood_ratio=exp(privacy.epsilon),
        attack_auc=compute_max_attack_auc(convert_epsilon_to_cost(privacy.epsilon, privacy.delta)),
    )


def has_guarantee(point: Point) -> bool:
    """Return whether `point` is private with secret noise. Simulated noise follows the seed."""
    return "budget" in point["tables"] and not point["simulated"]


def has_sensitive_weights(points: list[Point]) -> bool:
    """Return whether the tables of `points` hold the weights of a model without a guarantee."""
    return any(
        any(map(point["tables"].get, WEIGHT_TABLES)) and not has_guarantee(point)
        for point in points
    )


def build_privacy_section(points: list[Point]) -> list[Element]:
    """Return the page's section on privacy, which is empty if the run spent no budget."""
    if "budget" not in points[0]["tables"]:
        return []
    variables = _build_cost_variables(points) | {"describe_guarantee": describe_guarantee}
    return render_elements(SHARED_PACKAGE, "privacy_section.jinja", points, **variables)


def format_privacy_summary(points: list[Point]) -> str | None:
    """Return the terminal's line on privacy, or None if the run spent no budget."""
    if "budget" not in points[0]["tables"]:
        return None
    variables = build_point_variables(points[0]) | _build_cost_variables(points)
    return render_text(SHARED_PACKAGE, "privacy_summary.jinja", **variables)


def _build_cost_variables(points: list[Point]) -> Row:
    """Compose the costs of all `points`, since each is a separate release."""
    settings = [point["study"]["privacy"] for point in points]
    budgets = [(privacy["epsilon"], privacy.get("delta", DEFAULT_DELTA)) for privacy in settings]
    total_cost = sum(convert_epsilon_to_cost(epsilon, delta) for epsilon, delta in budgets)
    total_epsilon = convert_cost_to_epsilon(total_cost, budgets[0][1])
    return {"point_count": len(points), "total_epsilon": total_epsilon}
