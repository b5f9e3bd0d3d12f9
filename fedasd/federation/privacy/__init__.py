"""Differential privacy: what a release costs, the bound on each person's part, and the noise."""
