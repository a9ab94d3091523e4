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
from strata.tools.options import DEFAULT_CONFIG, SOURCE_HELP
from strata.tools.verdicts import CHOOSE_ONE, verdicts
from strata.workers.specs import DeviceSpec

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def init(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=SOURCE_HELP)] = DEFAULT_MODEL,
    config: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = DEFAULT_CONFIG,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Probe this machine, write a config, and say whether the model fits."""
    if config.exists() and not force:
        raise InputError(f"{config} exists; --force replaces it")
    loaded = Config.load(overrides={"model.source": model})
    found, device = machine.probe(), choose_device(loaded)
    team = device.team if device else ()
    findings = [
        f"{found.cpu}: {found.usable_cores} usable cores, {size(found.available_bytes)} of RAM available",
        *(f"GPU {each.index}: {size(each.free_bytes or 0)} free" for each in team),
        f'cpu.threads = "auto" means {choose_threads(loaded, device, found)[0]} here',
    ]
    try:
        config.write_text(_text(loaded, team, findings), encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {config}: {error.strerror}") from None
    for finding in findings:
        say(finding)
    can_run = _judge(loaded, found, device)
    advice = f"chat with `strata run --config {config}`" if can_run else "check its model.source before a run"
    say(f"wrote {config}; {advice}")


def _text(config: Config, team: tuple[DeviceSpec, ...], findings: list[str]) -> str:
    """It sets no sampling and no size, so that those follow the model."""
    values = {
        "version": config.version,
        "model": {"source": config.model.source, "context": config.model.context},
        "cpu": {"threads": config.cpu.threads},
    }
    text = "".join(f"# {finding}\n" for finding in findings) + "\n" + tomli_w.dumps(values)
    for each in team:
        table = {"backend": each.backend, "role": each.role, "index": each.index, "expert_cache": "auto"}
        text += "\n[[device]]\n" + tomli_w.dumps(table)
    return text


def _judge(config: Config, found: machine.Machine, device: DeviceSpec | None) -> bool:
    """Whether the source means just one model, and that can run with the devices that were written."""
    can_run = []
    try:
        for verdict in verdicts(Config.load(config, {"device": []}), found, device):  # so roles stay fixed
            say(verdict.text)
            can_run.append(verdict.can_run)
    except InputError as error:
        say(f"cannot tell whether the model fits: {error}")
        return False
    if len(can_run) > 1:
        say(CHOOSE_ONE)
    return can_run == [True]
