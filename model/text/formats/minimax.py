"""MiniMax-M2. One block holds all the calls:

<minimax:tool_call>
<invoke name="f">
<parameter name="a">1</parameter>
</invoke>
</minimax:tool_call>
"""

from strata.model.text.formats.tagged import Tag, TaggedFormat

_OPENER, _CLOSER = "<minimax:tool_call>", "</minimax:tool_call>"


class MiniMax(TaggedFormat):
    name = "minimax"
    signature = (_OPENER,)
    end_tokens = ("[e~[",)
    plain_markers = ("<think>", "</think>", _OPENER, _CLOSER)
    call_openers = (_OPENER, "<invoke name=")
    wrapper = (_OPENER, _CLOSER)
    head = Tag("<invoke name=", (">",), '<invoke name="{}">')
    key = Tag("<parameter name=", (">",), '<parameter name="{}">')
    value_end, call_end = "</parameter>", "</invoke>"
