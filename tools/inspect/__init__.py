"""`strata inspect`."""
