"""Deployment across real centres: the coordinator, the centre, and the transport between them."""
