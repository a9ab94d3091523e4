"""The chat of `strata run`, and the printing of one answer."""

from strata.tools.chat.conversation import converse
from strata.tools.chat.plain import print_answer

__all__ = ["converse", "print_answer"]
