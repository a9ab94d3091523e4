"""What all chat formats share: an answer is optional reasoning, and then content and calls."""

import msgspec

from strata.model.text.chat import Json, ParserOptions, Reasoning
from strata.model.text.grammar import ANY_TEXT, Constraint, Rules, literal
from strata.model.text.scanner import Scan, Scanner

Strings = tuple[str, ...]


class ChatFormat:
    """A family's markers, its forgiving parser and its grammar. This one knows no tool calls."""

    name = "plain"
    signature: Strings = ()  # all of these are in the template's source
    end_tokens: Strings = ()  # besides those that the model file names
    message_ends: Strings = ()  # tokens that end a message but not the answer, whatever the file says
    turn_openers: Strings = ()  # by default, whichever control token follows an end token
    # Tokens that structure an answer. The same characters in a message make a plain marker's token, as they
    # did in training, but never a control marker's.
    plain_markers: Strings = ("<think>", "</think>")
    control_markers: Strings = ()
    reasoning_start, reasoning_end = "<think>", "</think>"
    reasoning_label = ""  # a word that follows reasoning_start
    reasons_again = False  # whether reasoning may begin anew after content
    always_reasons = False  # if so, a request for no reasoning gets the lowest effort
    call_openers: Strings = ()  # the first is the proper one
    loose_openers: Strings = ()  # these may be the start of a call that lacks its opener

    # The prompt.

    def reasons(self, source: str) -> bool:
        """Whether a model with this template can reason."""
        return self.reasoning_start in source

    def adapt(self, messages: list[Json], tools: list[Json], source: str) -> tuple[list[Json], list[Json]]:
        """Messages and tools in OpenAI's form, as this family's templates need them."""
        return messages, tools

    def open_answer(self, prompt: str, reasons: bool, unwanted: bool, start: str) -> tuple[str, Reasoning]:
        """The rendered prompt with the start of the answer, and where that leaves the reasoning."""
        ending = prompt[-100:].rstrip()
        if ending.endswith(self.reasoning_start + self.reasoning_label):
            if unwanted or start:
                return f"{prompt}\n{self.reasoning_end}\n\n{start}", "off"
            return prompt, "open"
        is_over = ending.endswith(self.reasoning_end) or start
        return prompt + start, "optional" if reasons and not is_over else "off"

    # The parser.

    def read(self, text: Scanner) -> Scan[None]:
        state = text.options.reasoning
        if state == "open" or (state == "optional" and (yield from text.sees(self.reasoning_start))):
            yield from self._read_reasoning(text, is_open=state == "open")
        yield from self._read_content(text)

    def read_calls(self, text: Scanner) -> Scan[bool]:
        """Reads from an opener on. If no call begins there, it emits nothing and returns False."""
        yield from ()
        return False

    def closing(self, text: Scanner) -> str:
        return self.reasoning_end

    def continuation(self, text: Scanner) -> str:
        closing = self.closing(text) if text.in_reasoning else ""
        held = text.held_reasoning
        if held is None or self._final_calls("".join(held) + text.unread, text.options) is None:
            return closing
        # No grammar has checked calls in the reasoning, so the model must make them again.
        return closing + self.call_openers[0] if text.options.enforced else ""

    def _openers(self, options: ParserOptions) -> Strings:
        if not options.tools:
            return ()
        return self.call_openers if options.enforced else self.call_openers + self.loose_openers

    def _read_reasoning(self, text: Scanner, is_open: bool) -> Scan[None]:
        """Calls in the reasoning count if the answer ends with them. Otherwise they were only considered."""
        text.in_reasoning = True
        if not is_open:
            while (yield from text.accept(self.reasoning_start)) and self.reasoning_label:
                if (yield from text.accept(self.reasoning_label)):
                    break
        held: list[str] = []
        marker = yield from text.until((self.reasoning_end, *self._openers(text.options)), text.reasoning)
        if marker and marker != self.reasoning_end:
            text.held_reasoning = held
            marker = yield from text.until((self.reasoning_end,), held.append)
        if marker:
            text.take(len(marker))
            text.in_reasoning = False
        rest, calls_at = "".join(held), None
        if held and (yield from text.at_end()) and not text.cut_off and not text.options.enforced:
            calls_at = self._final_calls(rest, text.options)
        text.held_reasoning = None
        text.reasoning(rest[:calls_at])
        text.end_reasoning()
        if calls_at is not None:
            for delta in self._parsed(rest[calls_at:], text.options).deltas:
                (text.call if delta.kind == "call" else text.arguments)(delta.text)

    def _read_content(self, text: Scanner) -> Scan[None]:
        openers = self._openers(text.options)
        while marker := (yield from text.until((*openers, *self.control_markers), text.content)):
            start = text.position
            if marker == self.reasoning_start and self.reasons_again and not text.options.enforced:
                yield from self._read_reasoning(text, is_open=False)
            elif marker not in openers:
                text.take(len(marker))  # a stray control token is no text
            elif text.may_retry and (yield from self.read_calls(text)):
                text.last_calls_at = start if text.last_calls_at is None else text.last_calls_at
            elif not text.is_cut or marker not in self.call_openers:
                text.rewind(start)
                text.content(text.take(len(marker)))

    def _final_calls(self, text: str, options: ParserOptions) -> int | None:
        """Where the calls begin with which a text ends."""
        return self._parsed(text, options).last_calls_at

    def _parsed(self, whole: str, options: ParserOptions) -> Scanner:
        text = Scanner(msgspec.structs.replace(options, reasoning="off", enforced=False))
        text.feed(whole)
        text.ended = True
        next(self._read_content(text), None)
        return text

    # The grammar.

    def grammar(self, constraint: Constraint, reasoning: Reasoning) -> str:
        """The reasoning stays free. It may even end the answer, since the router then closes it."""
        rules = Rules()
        opener = f"/\\s{{0,2}}/ {literal(self.reasoning_start)}" if reasoning == "optional" else ""
        prose = rules.text_without(*self.call_openers)
        if opener:
            prose = rules.terminal(f"{prose} & ~(/\\s*/ {literal(self.reasoning_start)} {ANY_TEXT})")
        answers = []
        if constraint.allows_prose:
            answers.append(f"{prose}?")
        elif not constraint.must_call and (schema := constraint.schema) is not None:
            answers.append(rules.json(schema, schema, constraint.strict_schema))
        if constraint.tools:
            answers.append(self.write_calls(rules, constraint, prose if constraint.allows_prose else ""))
        answer = rules.add(" | ".join(answers))
        if reasoning == "off":
            return rules.grammar(answer)
        closed = rules.lazy(f"{opener} {ANY_TEXT} {literal(self.reasoning_end)}")
        unclosed = rules.terminal(f"{opener} {rules.text_without(self.reasoning_end)}")
        starts = [f"{closed} /\\n{{1,2}}/? {answer}", f"{unclosed}{'' if opener else '?'}"]
        return rules.grammar(" | ".join(starts + [answer] * bool(opener)))

    def write_calls(self, rules: Rules, constraint: Constraint, prose: str) -> str:
        """The rule for one call or more. `prose` is the terminal for text before them, or ""."""
        raise NotImplementedError(f"the {self.name} format has no tool calls")
