"""What prediction asks of the sites: one file for each query."""
