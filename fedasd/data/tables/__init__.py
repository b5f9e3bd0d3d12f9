"""Tabular data: file formats, columns, and the parsing and encoding of cells."""
