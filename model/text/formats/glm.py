"""GLM-4.5 and later: `<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>`.

GLM-4.5 and 4.6 put a line break between the tags, and later models none.
"""

from strata.model.text.formats.tagged import Tag, TaggedFormat
from strata.model.text.grammar import literal


class Glm(TaggedFormat):
    name = "glm"
    signature = ("<tool_call>", "<arg_key>")
    end_tokens = ("<|user|>", "<|observation|>")  # no token ends a turn, so the next role's does
    turn_openers = (*end_tokens, "<|assistant|>")
    plain_markers = (
        *("<think>", "</think>", "<tool_call>", "</tool_call>"),
        *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    )
    call_openers = ("<tool_call>",)
    head = Tag("<tool_call>", (), "<tool_call>{}")
    key = Tag("<arg_key>", ("</arg_key>", "<arg_value>"), "<arg_key>{}</arg_key>")
    value_end, call_end = "</arg_value>", "</tool_call>"

    def write_gap(self) -> str:
        return '"\\n"?'

    def write_key(self, name: str, is_string: bool) -> str:
        return f"{super().write_key(name, is_string)} {self.write_gap()} {literal('<arg_value>')}"
