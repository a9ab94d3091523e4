"""The arguments and options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from strata.pipeline import Config

DEFAULT_CONFIG = Path("strata.toml")
SOURCE_HELP = "A .gguf file, a folder or a hub id, with an optional :quant."

ModelArgument = Annotated[
    str | None, typer.Argument(metavar="MODEL", help=f"{SOURCE_HELP} Default: the config's model.source.")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Default: strata.toml, if it is here.")
]
SetOption = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the config.")
]
StatsOption = Annotated[bool, typer.Option("--stats", help="Show speeds, timings and lookups.")]


def load_config(model: str | None, path: Path | None, assignments: list[str] | None) -> "Config":
    """The config file, if there is one, changed by --set and by the MODEL argument."""
    from strata.pipeline.config import Config, parse_override
    from strata.pipeline.display import say

    if path is None and DEFAULT_CONFIG.exists():
        path = DEFAULT_CONFIG
        if model is not None:
            say(f"using {path} of this folder, with {model} as its model")
    overrides = dict(map(parse_override, assignments or []))
    if model is not None:
        overrides["model.source"] = model
    return Config.load(path, overrides)
