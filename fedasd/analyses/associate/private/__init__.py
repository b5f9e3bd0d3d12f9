"""Associations from noisy sums."""
