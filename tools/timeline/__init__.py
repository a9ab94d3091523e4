"""`strata inspect timeline`."""
