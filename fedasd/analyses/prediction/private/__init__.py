"""The solver of a private study: one model, and one test."""
