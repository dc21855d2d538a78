"""Decides what a request demands of its replies, and compiles the grammar that enforces it."""

from collections.abc import Callable
from dataclasses import replace

from warmturn.api.caller import Caller
from warmturn.api.guides import Guides
from warmturn.chat.conversation import Conversation, Guide
from warmturn.chat.grammar.masks import Compiler
from warmturn.chat.grammar.relaxing import Patterns
from warmturn.chat.grammar.writer import Demands, write_grammar
from warmturn.chat.pacing import Pacer
from warmturn.chat.reply.formats import Beginning, ReplyFormat
from warmturn.chat.tools.calls import ReplyRules
from warmturn.chat.tools.schemas import check_size
from warmturn.core.request import Constraint
from warmturn.errors import RequestError

MakeConstraint = Callable[[], Constraint]


class Enforcer:
    """Compiles the grammars for one model's replies. Any thread may call it."""

    def __init__(self, reply_format: ReplyFormat, compiler: Compiler) -> None:
        self._format = reply_format
        self._compiler = compiler

    def for_raw_prompt(self, guides: Guides, caller: Caller, pacer: Pacer) -> MakeConstraint | None:
        form = guides.form()
        if form is None:
            return None
        demands = Demands(guide=form) if isinstance(form, Guide) else Demands(schema=form)
        return self._compile(ReplyFormat(), Beginning(""), ReplyRules(), demands, caller, pacer)

    def for_chat(
        self,
        conversation: Conversation,
        beginning: Beginning,
        expected: ReplyRules,
        caller: Caller,
        pacer: Pacer,
    ) -> MakeConstraint | None:
        """Return what makes a constraint for one reply, or None if the replies are free."""
        if self._format.notation is None:
            expected = replace(expected, tools={}, strict=frozenset())
        if conversation.tool_choice == "required" or conversation.required_tool is not None:
            self._check_call_possible(expected, beginning)
            demands = Demands(call=True)
        else:
            demands = Demands(schema=conversation.response_schema, guide=conversation.guide)
        if demands.has_free_text and not expected.strict:
            return None
        if demands.schema is not None and beginning.continued_text is not None:
            raise RequestError(
                "a JSON schema applies to a whole reply, so the reply cannot go on from the "
                "assistant's last message: leave one of the two out",
                "response_format",
            )
        return self._compile(self._format, beginning, expected, demands, caller, pacer)

    def _check_call_possible(self, expected: ReplyRules, beginning: Beginning) -> None:
        if self._format.notation is None:
            raise RequestError(
                "a tool call cannot be required: this model's chat template has no notation for "
                "calls that could be worked out",
                "tool_choice",
            )
        if not expected.tools:
            raise RequestError("tool_choice requires a tool that is not listed", "tool_choice")
        if self._format.is_harmony and beginning.continued_text is not None:
            raise RequestError(
                "this model cannot make a call after its answer has begun: leave out the "
                "assistant's last message",
                "tool_choice",
            )

    def _compile(
        self,
        reply_format: ReplyFormat,
        beginning: Beginning,
        expected: ReplyRules,
        demands: Demands,
        caller: Caller,
        pacer: Pacer,
    ) -> MakeConstraint:
        param = "tools"
        if demands.guide:
            param = demands.guide.param
        elif demands.schema is not None:
            param = "response_format"
            check_size(demands.schema, param, pacer)
        enforced = expected.strict if demands.has_free_text else expected.tools
        check_size([expected.tools[name] for name in enforced], "tools", pacer)

        def write(patterns: Patterns) -> str:
            return write_grammar(reply_format, beginning, expected, demands, patterns, pacer)

        def compile_text(grammar: str) -> MakeConstraint:
            return self._compiler.compile(grammar, param, caller.tenant, caller.raise_if_hung_up)

        grammar = write(Patterns.LOOSENED)
        try:
            return compile_text(grammar)
        except RequestError:
            # Clients write patterns in JavaScript's dialect, and only compiling one shows whether
            # llguidance reads it. A call is still better enforced without them than refused.
            without_patterns = write(Patterns.DROPPED)
            if without_patterns == grammar:
                raise
        return compile_text(without_patterns)


def expected_reply(conversation: Conversation) -> ReplyRules:
    """Return what the request allows in its reply: which tools, and how many calls."""
    allowed = conversation.allowed_tools
    if conversation.required_tool is not None:
        allowed = frozenset([conversation.required_tool])
    if conversation.tool_choice == "none":
        allowed = frozenset()
    functions = [tool["function"] for tool in conversation.all_tools]
    tools = {
        function["name"]: function.get("parameters")
        for function in functions
        if allowed is None or function["name"] in allowed
    }
    return ReplyRules(
        tools,
        one_call=not conversation.parallel_tool_calls or conversation.required_tool is not None,
        fixed_form=conversation.response_schema is not None or conversation.guide is not None,
        listed_only=allowed is not None,
        strict=conversation.strict_tools.intersection(tools),
    )
