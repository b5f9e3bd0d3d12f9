"""report.html and its figures, rendered from a run directory alone."""
