"""DeepSeek-V3.2 and V4: MiniMax's layout, with the token DSML in each tag, and a flag for strings."""

import re

from strata.model.text.formats.tagged import Tag, TaggedFormat
from strata.model.text.grammar import literal

_BAR = "\uff5c"
_DSML = f"{_BAR}DSML{_BAR}"
_KEY = re.compile(r"""\s*["']?(.*?)["']?\s+string\s*=\s*["']?(true|false)["']?\s*""")


class DeepSeek(TaggedFormat):
    name = "deepseek"
    end_tokens = (f"<{_BAR}end\u2581of\u2581sentence{_BAR}>",)
    turn_openers = (f"<{_BAR}User{_BAR}>", f"<{_BAR}Assistant{_BAR}>")
    plain_markers = ("<think>", "</think>", _DSML)

    def __init__(self, block: str, space: str = "") -> None:
        """Each release has its own name for the block, and V4.1 puts a space into every tag."""
        mark = _DSML + space
        self.signature = (_DSML, f"{space}{block}>")
        self.wrapper = (f"<{mark}{block}>", f"</{mark}{block}>")
        self.head = Tag(f"<{mark}invoke name=", (">",), f'<{mark}invoke name="{{}}">')
        self.key = Tag(f"<{mark}parameter name=", (">",), f'<{mark}parameter name="{{}}" string="{{}}">')
        self.value_end, self.call_end = f"</{mark}parameter>", f"</{mark}invoke>"
        self.call_openers = (self.wrapper[0], self.head.opener)

    def read_key(self, inside_tag: str) -> tuple[str, list[str] | None]:
        if found := _KEY.fullmatch(inside_tag[:1000]):
            return found[1], ["string"] if found[2] == "true" else []
        return super().read_key(inside_tag)

    def write_key(self, name: str, is_string: bool) -> str:
        return literal(self.key.written.format(name, str(is_string).lower()))


DEEPSEEK_FORMATS = (DeepSeek("function_calls"), DeepSeek("tool_calls"), DeepSeek("calls", space=" "))
