"""Sweep execution, run directories, model files and prediction."""
