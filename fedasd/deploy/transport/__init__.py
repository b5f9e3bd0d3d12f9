"""HTTP clients and message formats that the coordinator and the centres both use."""
