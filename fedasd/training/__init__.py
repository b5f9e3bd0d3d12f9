"""Solvers that fit models from sums over the sites. Callbacks supply the sums."""
