"""Batch jobs: a file of prompts in, a file of results out, and no row lost between them."""

from strata.pipeline.batch.answerer import Answerer

__all__ = ["Answerer"]
