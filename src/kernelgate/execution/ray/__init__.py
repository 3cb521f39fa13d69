"""Leases devices from Ray: an embedded one, or a cluster."""
