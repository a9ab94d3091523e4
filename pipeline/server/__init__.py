"""The HTTP server behind `strata serve`. All but settings.py need the serve extra."""
