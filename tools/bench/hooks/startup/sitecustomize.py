"""Installs the hooks that `hooks.in_workers` has asked for."""

import json
import os

from strata.tools.bench import hooks

hooks.install(**json.loads(os.environ[hooks.VARIABLE]))
