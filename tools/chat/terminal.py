"""The chat in a terminal."""

import asyncio
import contextlib
from collections.abc import Iterable

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from rich.console import Console

from strata.pipeline import Engine, StrataError
from strata.pipeline.results import Stream
from strata.tools.chat.markdown import AnswerView
from strata.tools.chat.plain import HEALTH_CHECK_S


class Terminal:
    """Line editing and history. Pasted lines are one message."""

    def __init__(self, engine: Engine, commands: Iterable[str]) -> None:
        self._engine, self._console, keys = engine, Console(), KeyBindings()
        self._session = session = PromptSession[str](
            "> ",
            prompt_continuation="  ",
            key_bindings=keys,
            completer=WordCompleter(list(commands), sentence=True),
            complete_while_typing=False,
            reserve_space_for_menu=0,
        )

        @keys.add("escape", "enter")
        def new_line(event: KeyPressEvent) -> None:
            event.current_buffer.insert_text("\n")

        @keys.add("c-c", filter=Condition(lambda: bool(session.default_buffer.text)))
        def clear(event: KeyPressEvent) -> None:
            event.current_buffer.reset()

    def read(self) -> str:
        app = self._session.app

        async def watch() -> None:
            while not (error := self._engine.health().error):
                await asyncio.sleep(HEALTH_CHECK_S)
            app.exit(exception=StrataError(error))

        def start_watching() -> None:
            app.create_background_task(watch())

        return self._session.prompt(pre_run=start_watching)

    def show(self, stream: Stream) -> None:
        with contextlib.closing(AnswerView(self._console)) as view:
            for delta in stream.deltas():
                (view.reasoning if delta.kind == "reasoning" else view.content)(delta.text)
