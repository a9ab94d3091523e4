"""With this folder on PYTHONPATH, the primary drafts from answers that a test gives it."""

import json
import os
import sys
from pathlib import Path

if sys.orig_argv[-2:] == ["strata.workers.main", "primary"]:
    from strata.workers.primary.speculation import suffix as drafters

    class ScriptedDrafter:
        def __init__(self, prompt):
            script = json.loads(Path(os.environ["DRAFT_SCRIPT"]).read_text())
            self._rest = next(drafts for known, drafts in script if known == prompt)

        def propose(self, limit):
            return [(token, 1.0) for token in self._rest[:limit]]

        def accept(self, token):
            self._rest = self._rest[1:]

    drafters.SuffixDrafter = ScriptedDrafter
