"""What a study can find out. Each analysis has its own queries, tables and figures."""
