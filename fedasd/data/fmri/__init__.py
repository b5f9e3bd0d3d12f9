"""Discovery and parsing of fMRI scan files, and computation of connectivity features."""
