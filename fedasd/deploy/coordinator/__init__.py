"""The coordinator: its server, certificates and proposals, and the execution of a study."""
