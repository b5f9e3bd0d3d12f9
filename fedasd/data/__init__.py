"""Conversion of input files to a `Cohort`, and assignment of its rows to folds and clients."""
