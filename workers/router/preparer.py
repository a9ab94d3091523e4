"""Turns a request into tokens and a grammar. All work that grows with a request's size is done here."""

import re
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from strata.model.text.chat import Json, ParserOptions, Reasoning, Tool
from strata.model.text.formats import PLAIN
from strata.model.text.grammar import Constraint
from strata.model.text.schemas import parameter_types
from strata.model.text.template import Conversation, PromptTooLarge
from strata.model.text.tokenizer import Pieces, Tokenizer, TooManyTokens
from strata.shm.errors import InputError
from strata.workers import messages
from strata.workers.request import (
    MAX_STOP_CHARACTERS,
    MAX_STOPS,
    RAW_MAX_TOKENS,
    Request,
    nested_levels,
    too_deep,
)

if TYPE_CHECKING:
    from strata.model.text.matcher import GrammarCompiler

Step = Literal["request", "template", "tokens", "schema"]

MAX_CHARACTERS_PER_TOKEN = 32  # of the context; ordinary text has 3 to 5
_MIN_CHARACTERS = 1 << 21  # so that a prompt somewhat past a small context can still be counted
_COMPILER_STACK_BYTES = 64 << 20  # less than the primary's, so what compiles here compiles there
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class Prepared(Struct, tag=True):
    """A request, reduced to what the router and the primary need."""

    start: messages.Start
    is_chat: bool
    parser: ParserOptions
    reasoning_budget: int | None
    prompt_logprobs: int | None
    prompt_only: bool
    state_hash: bool
    explain_cache: bool


class Preparer:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._max_characters = max(MAX_CHARACTERS_PER_TOKEN * context, _MIN_CHARACTERS)
        self._begin: Callable[[Step, int], None] = lambda step, characters: None

    def run(
        self, job: messages.Generate | messages.Tokenize, begin: Callable[[Step, int], None]
    ) -> Prepared | messages.Tokenized | messages.Refused:
        """It calls `begin` before each step, with the size of the text that the step must go through."""
        self._begin = begin
        try:
            begin("request", len(job.body))
            request = _decoded(job.body)
            if isinstance(job, messages.Tokenize):
                return self._tokenize(job, request)
            return self._prepare(job, request)
        except InputError as error:
            return refusal(job.request, error)

    def check_prompt(self, tokens: list[int], room: int) -> None:
        if not tokens:
            raise InputError("the prompt is empty", "empty_prompt")
        if len(tokens) + room > self._context:
            raise self._too_long(len(tokens))
        self._check_ids(tokens)

    def _tokenize(self, job: messages.Tokenize, request: Request) -> messages.Tokenized:
        tokenizer = self._tokenizer
        if isinstance(text := request.prompt, str) and request.suffix is None:
            self._begin("tokens", len(text))
            tokens = tokenizer.encode_pieces(tokenizer.split(text) if job.control_tokens else [text])
            tokens = tokenizer.with_bos(tokens) if job.bos else tokens
        else:
            tokens, _ = self._prompt(request, len(job.body), limit=None)
            self._check_ids(tokens)
        return messages.Tokenized(
            job.request, tokens, [*map(tokenizer.spelling, tokens)] if job.pieces else []
        )

    def _prepare(self, job: messages.Generate, request: Request) -> Prepared:
        sampling, is_chat = request.sampling, request.messages is not None
        stops = sampling.stop_strings
        if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
            limits = f"{MAX_STOPS} stop strings of {MAX_STOP_CHARACTERS} characters"
            raise InputError(f"a request may have up to {limits}", parameter="stop")
        constraint = self._constraint(request)
        tokens, reasoning = self._prompt(request, len(job.body), limit=2 * self._context)
        self.check_prompt(tokens, room=0 if request.prompt_only else 1)
        stop_ids = sorted(set(sampling.stop_ids or []))
        self._check_ids([*map(int, sampling.logit_bias or {}), *stop_ids])
        if not sampling.ignore_eos:
            stop_ids += self._tokenizer.stop_ids
            stop_ids += [] if request.suffix is None else self._tokenizer.infill_stop_ids
        max_tokens = sampling.max_tokens or (self._context if is_chat else RAW_MAX_TOKENS)
        turns = self._tokenizer.turn_starts(tokens)

        self._begin("schema", 0)
        grammar = self._grammar(request, constraint, reasoning)
        parser = ParserOptions(
            reasoning=reasoning,
            tools={tool.name: parameter_types(tool.schema) for tool in constraint.tools},
            parallel_calls=constraint.parallel_calls,
            enforced=grammar is not None,
        )
        max_tokens = min(max_tokens, self._context - len(tokens))
        return Prepared(
            start=messages.Start(job.request, tokens, max_tokens, sampling, stop_ids, grammar, turns),
            is_chat=is_chat,
            parser=parser,
            reasoning_budget=request.reasoning_budget,
            prompt_logprobs=request.prompt_logprobs,
            prompt_only=request.prompt_only,
            state_hash=bool(request.state_hash),
            explain_cache=request.explain_cache,
        )

    def _prompt(self, request: Request, size: int, limit: int | None) -> tuple[list[int], Reasoning]:
        if (request.prompt is None) == (request.messages is None):
            raise InputError("a request needs either a prompt or messages")
        if request.suffix is not None and not isinstance(request.prompt, str):
            raise InputError("a suffix needs a text as its prompt", parameter="suffix")
        if isinstance(request.prompt, list):
            return request.prompt, "off"
        if size > 4 * self._max_characters:  # not 1 x, since a template may drop old reasoning
            raise self._too_long(size // 4, "about ")
        try:
            pieces, reasoning = self._pieces(request, size)
            self._begin("tokens", sum(len(piece) for piece in pieces if isinstance(piece, str)))
            tokens = self._tokenizer.encode_pieces(pieces, limit)
        except PromptTooLarge:
            raise self._too_long(max(size, self._max_characters) // 4, "about ") from None
        except TooManyTokens as error:
            raise self._too_long(error.estimate, "about ") from None
        return tokens and self._tokenizer.with_bos(tokens), reasoning

    def _pieces(self, request: Request, size: int) -> tuple[Pieces, Reasoning]:
        if request.messages is not None:
            self._begin("template", size)
            tools = list(map(_for_template, request.tools))
            options = (request.answer_start, request.thinking, request.effort, request.today)
            chat = Conversation(request.messages, tools, request.template_variables, *options)
            return self._tokenizer.render(chat, self._max_characters)
        text = str(request.prompt)
        if request.suffix is None:
            return self._tokenizer.split(text), "off"
        if self._tokenizer.infill_ids is None:
            problem = "this model has no tokens for filling in the middle, so it takes no suffix"
            raise InputError(problem, "unsupported_parameter", "suffix")
        before_prefix, before_suffix, before_middle = self._tokenizer.infill_ids
        return [before_prefix, text, before_suffix, request.suffix, before_middle], "off"

    def _constraint(self, request: Request) -> Constraint:
        tools, forced = request.tools, request.forced_tool
        _check_tool_names(tools, forced)
        must_call = request.tool_choice == "required" or forced is not None
        if must_call and not tools:
            raise InputError("a tool call is required, but there are no tools", parameter="tool_choice")
        if tools and request.messages is None:
            raise InputError("tools need messages, not a raw prompt", parameter="tools")
        if request.tool_choice == "none" and forced is None:
            tools = []
        if tools and not self._tokenizer.format.call_openers:
            problem = "this model's chat template has no known form of tool call, so tools are not supported"
            raise InputError(problem, "unsupported_parameter", "tools")
        tools = [tool for tool in tools if forced in (None, tool.name)]
        parallel = request.parallel_calls and forced is None
        return Constraint(tools, must_call, parallel, request.schema, request.strict_schema)

    def _grammar(self, request: Request, constraint: Constraint, reasoning: Reasoning) -> str | None:
        chat_format = PLAIN if request.messages is None else self._tokenizer.format
        is_needed = not constraint.allows_prose or any(tool.strict for tool in constraint.tools)
        what = "JSON output or a forced or strict tool call"
        if is_needed and request.sampling.ignore_eos:
            raise InputError(f"ignore_eos cannot go with {what}", parameter="ignore_eos")
        if request.answer_start and not constraint.allows_prose:
            problem = f"a last assistant message cannot be continued with {what}"
            raise InputError(problem, "unsupported_parameter", "messages")
        # The model still sees tools that it may not call, so a grammar keeps it from trying.
        forbids_calls = request.tools and not constraint.tools and chat_format.call_openers
        if not is_needed and not (forbids_calls and not request.sampling.ignore_eos):
            return None
        grammar = chat_format.grammar(constraint, reasoning)
        self._compiler.compile(grammar).result()
        return grammar

    @cached_property
    def _compiler(self) -> "GrammarCompiler":
        from strata.model.text.matcher import GrammarCompiler  # slow to import, and most runs never need it

        return GrammarCompiler(self._tokenizer, _COMPILER_STACK_BYTES)

    def _check_ids(self, tokens: list[int]) -> None:
        size = self._tokenizer.size
        if (stray := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise InputError(f"token id {stray} is outside the vocabulary, 0 to {size - 1}", "invalid_token")

    def _too_long(self, count: int, hedge: str = "") -> InputError:
        limit = f"model.context is {self._context} for prompt and answer"
        error = InputError(f"the prompt has {hedge}{count} tokens, but {limit}", "context_length_exceeded")
        error.prompt_tokens = count
        return error


def refusal(request: int, error: InputError) -> messages.Refused:
    return messages.Refused(request, error.code, str(error), True, error.parameter, error.prompt_tokens)


def _decoded(body: bytes) -> Request:
    try:
        request = msgspec.json.decode(body, type=Request)
    except msgspec.ValidationError as error:
        raise InputError(f"the request is not valid: {error}") from None
    except RecursionError:
        raise too_deep() from None
    schemas = (tool.schema for tool in request.tools)
    for _ in nested_levels(request.messages, request.schema, request.template_variables, *schemas):
        pass  # templates and schemas recurse into these
    return request


def _check_tool_names(tools: list[Tool], forced: str | None) -> None:
    names = set()
    for tool in tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            rule = "1 to 128 letters, digits or any of _ - . :"
            raise InputError(f"the tool name {tool.name[:140]!r} must be {rule}", parameter="tools")
        if tool.name in names:
            raise InputError(f"two tools are named {tool.name}", parameter="tools")
        names.add(tool.name)
    if forced is not None and forced not in names:
        raise InputError(
            f"tool_choice names {forced[:140]!r}, which is not in tools", parameter="tool_choice"
        )


def _for_template(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }
