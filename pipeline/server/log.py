"""What the log says of a request. It never quotes a prompt or an answer."""

import time

from strata.pipeline import display
from strata.pipeline.results import Result
from strata.workers.messages import Lookups, Update

_PROGRESS_S = 5.0


def summary(results: list[Result], samples: int) -> str:
    """Figures for all choices together. A prompt counts once, however many samples it has."""
    prompts = [result.usage for result in results[::samples]]
    prompt, cached = sum(each.prompt_tokens for each in prompts), sum(each.cached_tokens for each in prompts)
    generated = sum(result.usage.completion_tokens for result in results)
    began_s = min(each.queued_s for each in results)
    prefill_s = max(each.first_token_s for each in results[::samples]) - began_s
    decode_s = max(each.last_token_s for each in results) - min(each.first_token_s for each in results)
    parts = [
        f"{prompt:,} prompt tokens ({cached:,} cached){_speed(prompt - cached, prefill_s)}",
        f"{generated:,} generated{_speed(generated - len(results), decode_s)}",
    ]
    if (lookups := sum((result.lookups for result in results), Lookups())).total:
        parts.append(f"hit rate {(lookups.primary + lookups.other_gpu) / lookups.total:.1%}")
    accepted, drafted = sum(each.accepted for each in results), sum(each.drafted for each in results)
    parts.append(f"{accepted:,} of {drafted:,} drafts accepted")
    if results[0].seed is not None:
        parts.append(f"seed {results[0].seed}")
    return ", ".join(parts)


class PrefillProgress:
    """Logs how far a long prompt has come, at most every few seconds."""

    def __init__(self, route: str, every_s: float = _PROGRESS_S) -> None:
        self._route, self._every_s = route, every_s
        self._logged_at = time.monotonic()

    def observe(self, update: Update) -> None:
        if update.prefilled and (now := time.monotonic()) >= self._logged_at + self._every_s:
            self._logged_at = now
            done, total = update.prefilled, update.prompt_tokens
            display.say(f"{self._route} prefill: {done:,} of {total:,} tokens ({done / total:.0%})")


def _speed(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:,.1f} tokens/s" if tokens > 0 and seconds > 0 else ""
