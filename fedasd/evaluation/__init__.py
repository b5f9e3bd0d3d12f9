"""Metrics with intervals, overall and by stratum, from sums over the sites' test rows."""
