"""Sums and estimators that several analyses share."""
