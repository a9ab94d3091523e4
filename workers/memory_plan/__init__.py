"""Decides what a run keeps in RAM and on each GPU. No other module budgets memory.

- `plan`: the size of everything, given a RunSpec. The supervisor and every worker compute the same plan.
- `vram`: what a GPU has room for, and how large its expert cache is.
- `kv_pool`: how much KV there can be, and how much of it is borrowed from the expert cache.
- `throughput`: whether memory pays better as KV or as expert cache.
- `layer_split`: which layers each stage takes.
- `ram`: how the RAM is shared between experts, the prefix cache and other programs.
- `fitting`: the values of the "auto" keys, and the refusal of a run that cannot fit.
"""

from strata.workers.memory_plan.plan import ARENA, EXCHANGE, HANDOFF, MemoryPlan, plan_memory

__all__ = ["ARENA", "EXCHANGE", "HANDOFF", "MemoryPlan", "plan_memory"]
