"""Runs `strata bench` in this process."""

import importlib.util

import pytest
from typer.testing import CliRunner

from strata.tools.bench.commands import app

needs_peer = pytest.mark.skipif(not importlib.util.find_spec("llama_cpp"), reason="no llama-cpp-python")
SHORT = ("--decode", 6, "--depth", 20, "--prompt", 9, "--prompt", 33)


def bench(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
