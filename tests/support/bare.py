"""Runs a model file on a bare back end, inside the test's own process."""

from itertools import pairwise

import numpy as np
from backends import read_blobs, started_with_exchange

from strata.kernels import abi
from strata.kernels.graph.program import Limits, Pass
from strata.model.architectures import trace_model
from strata.model.gguf.reader import GgufFile
from strata.workers.primary.state_hash import hash_state

PAGES = [[3, 0, 6, 5], [1, 2, 4, 7]]  # by slot


class Bare:
    """`routed` has, for each layer of experts, the ids that each row so far was routed to."""

    def __init__(self, name, path, sidecar=None, **limits):
        limits = Limits(**{"rows": 128, "context": 256, "slots": 2, "pages": 8, "mtp": True} | limits)
        program, weights = trace_model(GgufFile(path, sidecar), limits)
        blobs = read_blobs(weights, program.experts)
        self.backend, self._exchange = started_with_exchange(
            "auto" if name == "cpu" else name, program, blobs
        )
        self.routed = [np.empty((0, program.experts.top_k), np.int16)] * program.experts.layers
        for slot, pages in enumerate(PAGES):
            self.backend.write_page_table(slot, pages)

    def run(self, *runs, kind=Pass.STEP, shift=0):
        """A run is (slot, text, start, end, kept). Returns the logits of the batch's last 64 rows."""
        batch, row, line = self.backend.batch, 0, 0
        for index, (slot, text, start, end, kept) in enumerate(runs):
            rows = slice(row, row + end - start)
            batch.tokens[rows], batch.positions[rows] = text[start + shift : end + shift], range(start, end)
            batch.earlier[rows] = [([-1, -1, *text])[i : i + 2][::-1] for i in range(start, end)]
            batch.slots[rows], batch.segments[index] = slot, (row, end - start, kept, line)
            row, line = rows.stop, line + end - start - kept
        outputs = min(row, 64)
        batch.outputs["row"][:outputs], batch.outputs["top_p"] = range(row - outputs, row), 1
        batch.seal(row, outputs, 1, len(runs))
        self.backend.prepare(row, kind)
        self.backend.run()
        for layer in self.backend.program.expert_layers(kind):
            self.routed[layer] = np.concatenate([self.routed[layer], self._posted_ids(layer, row)])
        if kind.has_outputs:
            return self.backend.read_logits(0, outputs).view(np.float32).reshape(outputs, -1)
        return None

    def draft(self, run, first_source=0):
        """The MTP layer's logits for a run, from consecutive outputs of the pass before."""
        rows = run[3] - run[2]
        self.backend.batch.sources[:rows] = range(first_source, first_source + rows)
        return self.run(run, kind=Pass.DRAFT, shift=1)

    def read(self, slot, text, cuts):
        return np.concatenate([self.run((slot, text, a, b, b - a)) for a, b in pairwise(cuts)])

    def _posted_ids(self, layer, rows):
        layout = self._exchange.layout
        mailbox = self._exchange.view_at(0).mailboxes + layer * layout.mailbox_bytes
        ids = self._exchange.memory[mailbox + abi.Mailbox.ids.offset :].view(np.int16)
        return ids[: rows * layout.experts.top_k].reshape(rows, -1)

    def hash(self, slot, positions):
        return hash_state(self.backend, slot, PAGES[slot], positions)
