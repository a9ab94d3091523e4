"""A whole run whose workers are threads of the test's own process, which start far sooner than processes."""

import contextlib
import gc
import os
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from strata.shm import segment
from strata.workers import cpu_experts, helper, messages, stage
from strata.workers.channel import Channel
from strata.workers.memory_plan import plan_memory
from strata.workers.planner import worker as planner
from strata.workers.primary.core import EngineCore
from strata.workers.primary.pipeline_runner import open_runner
from strata.workers.specs import CPU_EXPERTS, PLANNER, PRIMARY, ROUTER, SUPERVISOR, RunSpec, WorkerSpec

_MODULES = {PLANNER: planner, CPU_EXPERTS: cpu_experts, "helper": helper, "peer": helper, "stage": stage}


class Run:
    """The test's thread is the primary. `sent` has what the workers told the router and the supervisor."""

    def __init__(self, core, sent):
        self.core, self.sent, self._requests = core, sent, 0

    def answer(self, prompts, max_tokens):
        """The tokens and state hash of each prompt. They run together, and are sampled."""
        requests = range(self._requests, self._requests + len(prompts))
        self._requests = requests.stop
        params = messages.SamplingParams(temperature=1.0, seed=7)
        for request, prompt in zip(requests, prompts, strict=True):
            self.core.handle(messages.Start(request, prompt, max_tokens, params, []))
        while self.core.step() or self.core.is_preparing:
            pass
        outcomes = []
        for request in requests:
            tokens = [each.token for each in self.messages(messages.Token) if each.request == request]
            self.core.handle(messages.End(request, len(tokens), state_hash=True))
            outcomes.append((tokens, self.messages(messages.Ended)[-1].state_hash))
        return outcomes

    def statistics(self):
        self.core.handle(messages.AskStatistics(0, detailed=True))
        return self.messages(messages.Statistics)[-1]

    def loaded(self):
        """The statistics once nothing is being loaded."""
        while (statistics := self.statistics()).ram.is_loading:
            time.sleep(0.01)
        return statistics

    def messages(self, kind):
        return [each for each in self.sent if isinstance(each, kind)]


@contextlib.contextmanager
def threaded_run(model, **values):
    gc.collect()  # an earlier run's GPU memory must not be freed during a step, as that waits for the GPU
    defaults = {"context": 512, "chunk": 64, "slots": 4, "threads": 2, "spin": False, "patience_s": 20}
    run = RunSpec(model_path=str(model), **defaults | values)
    memory, run_id, sent = plan_memory(run), secrets.token_hex(8), []
    segments = {name: segment.create(name, size) for name, size in memory.segments.items()}
    channels = {name: Channel(run_id, name) for name in run.workers if name != ROUTER}
    others = [name for name in channels if name != PRIMARY]

    def arguments(name):
        def send(to, message):
            sent.append(message) if to in (ROUTER, SUPERVISOR) else channels[name].send(to, message)

        spec = WorkerSpec(name=name, run=run, run_id=run_id, segments=segments)
        return spec, SimpleNamespace(send=send, receive=channels[name].receive)

    with ThreadPoolExecutor(len(others) + 1) as pool:
        workers = [pool.submit(_MODULES[name.rstrip("0123456789")].run, *arguments(name)) for name in others]
        try:
            spec, channel = arguments(PRIMARY)
            runner = open_runner(memory, spec, channel)
            while sum(isinstance(each, messages.Ready) for each in sent) < len(others):
                assert not [each.result() for each in workers if each.done()]
                time.sleep(0.005)
            yield Run(EngineCore(runner, run, channel), sent)
        finally:
            for name in others:
                channels[PRIMARY].send(name, messages.Stop())
    for channel in channels.values():
        channel.close()
    for descriptor in segments.values():
        os.close(descriptor)
