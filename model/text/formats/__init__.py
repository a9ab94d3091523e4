"""One ChatFormat for each family of chat templates."""

from strata.model.text.formats.base import ChatFormat
from strata.model.text.formats.deepseek import DEEPSEEK_FORMATS
from strata.model.text.formats.gemma import Gemma
from strata.model.text.formats.glm import Glm
from strata.model.text.formats.granite import Granite
from strata.model.text.formats.harmony import Harmony
from strata.model.text.formats.minimax import MiniMax
from strata.model.text.formats.qwen import QwenJson, QwenXml
from strata.model.text.formats.sections import DeepSeekV3, DeepSeekV31, Kimi

PLAIN = ChatFormat()  # reasoning between <think> tags, and no tool calls

# A template that shows several signatures belongs to the first.
FORMATS: tuple[ChatFormat, ...] = (
    Harmony(),
    Gemma(),
    MiniMax(),
    *DEEPSEEK_FORMATS,
    DeepSeekV3(),
    DeepSeekV31(),
    Kimi(),
    Glm(),
    QwenXml(),
    QwenJson(),
    Granite(),
)


def format_of(template: str) -> ChatFormat:
    """A template teaches the model its format, so its source shows which one that is."""
    return next((each for each in FORMATS if all(sign in template for sign in each.signature)), PLAIN)
