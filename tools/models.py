"""`strata models`: what Strata has downloaded or converted."""

from typing import Annotated

import typer

from strata.model.sources.stored import find_stored, stored_models
from strata.pipeline.display import say
from strata.shm.errors import InputError
from strata.shm.sizes import size

app = typer.Typer(help="List the models that Strata has downloaded or converted, or remove them.")


@app.callback(invoke_without_command=True)
def list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_models()


@app.command("list")
def list_models() -> None:
    """List them with their sizes. This is the default."""
    if not (models := stored_models()):
        say("no model is stored; `strata run MODEL` fetches one")
        return
    rows = [("NAME", "SIZE", "KIND"), *((model.name, size(model.size), model.kind) for model in models)]
    width = max(len(name) for name, _, _ in rows)
    for name, amount, kind in rows:
        print(f"{name:<{width}}  {amount:>10}  {kind}")
    say(f"{size(sum(model.size for model in models))} in all; `strata models rm NAME` removes one")


@app.command("remove", hidden=True)
@app.command("rm")
def remove(
    names: Annotated[
        list[str],
        typer.Argument(
            metavar="NAME...", help="A listed name, a hub id with a type, or a hub id for all of it."
        ),
    ],
) -> None:
    """Remove models. Files that Strata did not fetch or make are never touched."""
    chosen = {name: find_stored(name) for name in names}
    for name, models in chosen.items():
        if not any(model.is_own for model in models):
            raise InputError(
                f"Strata has no record of fetching {name}, so it stays; `hf cache rm` removes it"
            )
    by_identity = {
        (model.name, model.kind, model.conversion): model for models in chosen.values() for model in models
    }
    for model in by_identity.values():
        if model.is_own:
            model.remove()
            say(f"removed {model.name} ({size(model.size)})")
        else:
            say(f"left {model.name}, which Strata has no record of fetching; `hf cache rm` removes it")
