"""Reads the JSON that models write, slips and all, and emits proper JSON as it goes.

It takes raw line breaks and unescaped quotes in strings, single quotes, bare keys, Python's constants,
missing and surplus commas, and closing brackets that are missing at the end.
"""

import json
import re

from strata.model.text.scanner import SPACES, Scan, Scanner, Sink, discard

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_MAX_DEPTH = 64
_LITERAL = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_BARE_VALUE = re.compile(r"[^,{}\[\]<\n\"]*")
_BARE_KEY = re.compile(r"[^:,{}\[\]<\n\"]*")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", **{each: each for each in "\"'\\/"}}
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")


class BrokenJson(Exception):
    """The text is cut off, or beyond repair. What was emitted stays unclosed, so that nobody acts on it."""


def dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def read_arguments(text: Scanner, call_ends: tuple[str, ...], raw_quote: str | None = None) -> Scan[None]:
    """Emits a call's arguments. If they are beyond repair, the rest of the call is skipped, not shown."""
    try:
        yield from JsonReader(text, text.arguments, raw_quote).value()
    except BrokenJson:
        yield from text.until(call_ends, discard)


class JsonReader:
    def __init__(self, text: Scanner, emit: Sink, raw_quote: str | None = None) -> None:
        """Between two raw quotes nothing is escaped."""
        self._text, self._emit = text, emit
        self._quotes = ('"', "'", *filter(None, [raw_quote]))

    def value(self, depth: int = 0) -> Scan[None]:
        if depth > _MAX_DEPTH:
            raise BrokenJson
        opener = yield from self._text.accept("{", "[", *self._quotes)
        if opener in ("{", "["):
            self._emit(opener)
            yield from self.items("}" if opener == "{" else "]", depth + 1)
        elif opener:
            self._emit('"')
            yield from self._string(opener, lambda piece: self._emit(dump(piece)[1:-1]), is_key=False)
            self._emit('"')
        else:
            word = yield from self._bare(_BARE_VALUE)
            word = PYTHON_WORDS.get(word, word)
            self._emit(word if _LITERAL.fullmatch(word) else dump(word))

    def items(self, closer: str, depth: int = 0) -> Scan[None]:
        """The rest of an object or array."""
        text, separator = self._text, ""
        while (mark := (yield from text.accept(closer, ","))) != closer:
            if mark:
                continue
            if text.is_cut:
                raise BrokenJson
            if (yield from self._ends_early()):
                break
            if closer == "}":
                key = yield from self.key()
                self._emit(f"{separator}{dump(key)}: ")
            else:
                self._emit(separator)
            yield from self.value(depth)
            separator = ", "
        self._emit(closer)

    def key(self) -> Scan[str]:
        """A key and its colon."""
        pieces: list[str] = []
        if quote := (yield from self._text.accept(*self._quotes)):
            yield from self._string(quote, pieces.append, is_key=True)
        else:
            pieces.append((yield from self._bare(_BARE_KEY)))
        if not (yield from self._text.accept(":")):
            raise BrokenJson
        return "".join(pieces)

    def _ends_early(self) -> Scan[bool]:
        """Whether the answer's end or a tag stands where a closing bracket should."""
        if (yield from self._text.at_end()):
            return True
        return (yield from self._text.sees("<")) and not (yield from self._text.sees(*self._quotes))

    def _bare(self, characters: re.Pattern[str]) -> Scan[str]:
        yield from self._text.run(SPACES)
        word = (yield from self._text.run(characters)).strip()
        if not word or self._text.is_cut:
            raise BrokenJson
        return word

    def _string(self, quote: str, sink: Sink, is_key: bool) -> Scan[None]:
        text, is_raw = self._text, len(quote) > 1
        while marker := (yield from text.until((quote,) if is_raw else (quote, "\\"), sink)):
            text.take(len(marker))
            if marker != quote:
                sink((yield from self._escape()))
            elif is_key or is_raw or (yield from self._closes_string(quote)):
                return
            else:
                sink(quote)
        raise BrokenJson

    def _closes_string(self, quote: str) -> Scan[bool]:
        """A quote that nothing of JSON follows is one that the model forgot to escape."""
        text = self._text
        if (yield from text.at_end()) or (yield from text.sees(",", "}", "]", "</")):
            return True
        return (yield from text.peek()).isspace() and (yield from text.sees(quote))

    def _escape(self) -> Scan[str]:
        """What follows a backslash. An unknown escape, as in a regular expression, keeps its backslash."""
        text, start = self._text, self._text.position
        if (letter := (yield from text.peek())) in _ESCAPES:
            return _ESCAPES[text.take(1)]
        if letter != "u" or (code := (yield from self._code_unit("u"))) is None:
            text.rewind(start)
            return "\\"
        start = text.position
        if 0xD800 <= code < 0xDC00 and 0xDC00 <= (low := (yield from self._code_unit("\\u")) or 0) < 0xE000:
            return chr(0x10000 + (code - 0xD800 << 10) + low - 0xDC00)
        text.rewind(start)
        return "\ufffd" if 0xD800 <= code < 0xE000 else chr(code)

    def _code_unit(self, prefix: str) -> Scan[int | None]:
        read = ""
        for allowed in (*({letter} for letter in prefix), *[_HEX_DIGITS] * 4):
            if (yield from self._text.peek()) not in allowed:
                return None
            read += self._text.take(1)
        return int(read[-4:], 16)
