"""The HTTP server behind `strata serve`."""
