"""Renders a model's markdown for the page. The only HTML in the result is the renderer's own."""

from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markdown_it.utils import EnvType, OptionsDict
from msgspec import Struct

# With images off, `![text](url)` becomes a link, so nothing is fetched until the user clicks.
_MARKDOWN = MarkdownIt("js-default", {"breaks": True}).disable("image")


class Rendered(Struct):
    """Only the last block of a text can still change as it grows, so the page sends just that one again."""

    settled: str  # HTML of every block but the last
    settled_lines: int
    last: str


def render(text: str) -> Rendered:
    # A line that is still arriving can join the block before it: "2" is a paragraph, "2." a list item.
    whole_lines = text.count("\n")
    tokens = _MARKDOWN.parse(text)
    split, line = 0, 0
    for index, token in enumerate(tokens):
        if token.level == 0 and token.map and token.map[0] < whole_lines:
            split, line = index, token.map[0]
    return Rendered(_html(tokens[:split]), line, _html(tokens[split:]))


def _html(tokens: Sequence[Token]) -> str:
    html: str = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return html


def _open_link(
    renderer: RendererHTML, tokens: Sequence[Token], index: int, options: OptionsDict, env: EnvType
) -> str:
    tokens[index].attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
    return renderer.renderToken(tokens, index, options, env)


_MARKDOWN.add_render_rule("link_open", _open_link)
