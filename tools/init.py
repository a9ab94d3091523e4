"""`strata init`: a config for this machine."""

from pathlib import Path
from typing import Annotated

import tomli_w
import typer

from strata.pipeline import Config, InputError
from strata.pipeline.display import say
from strata.pipeline.launch import machine
from strata.pipeline.launch.devices import choose_device
from strata.pipeline.launch.resolve import choose_threads
from strata.shm.sizes import size
from strata.tools.model_fit import describe_fit
from strata.tools.options import DEFAULT_CONFIG, SOURCE_HELP

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def init(
    model: Annotated[str, typer.Argument(help=SOURCE_HELP)] = DEFAULT_MODEL,
    config: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = DEFAULT_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Probe this machine and write a config."""
    write_config(config, model, force)


def write_config(path: Path, model: str, force: bool) -> None:
    if path.exists() and not force:
        raise InputError(f"{path} exists; --force replaces it")
    config = Config.load(overrides={"model.source": model})
    found, device = machine.probe(), choose_device(config)
    threads, _ = choose_threads(config, device, found)
    findings = [
        f"{found.cpu}: {found.usable_cores} usable cores, {size(found.available_bytes)} of RAM available",
        *(f"GPU {each.index}: {size(each.free_bytes or 0)} free" for each in (device.team if device else ())),
        f'cpu.threads = "auto" means {threads} here',
    ]
    values = {
        "version": config.version,
        "model": {"source": config.model.source, "context": config.model.context},
        "cpu": {"threads": config.cpu.threads},
    }
    text = "".join(f"# {finding}\n" for finding in findings) + "\n" + tomli_w.dumps(values)
    for each in device.team if device else ():
        table = {"backend": each.backend, "role": each.role, "index": each.index, "expert_cache": "auto"}
        text += "\n[[device]]\n" + tomli_w.dumps(table)
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    lines, can_run = describe_fit(model, found.available_bytes)
    for line in (*findings, *lines):
        say(line)
    advice = f"chat with `strata run --config {path}`" if can_run else "check its model.source before a run"
    say(f"wrote {path}; {advice}")
