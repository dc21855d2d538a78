"""The made-up messages with which a chat template is examined.

warmturn has no code for any one template. It renders short conversations of these messages, called
probes, and learns from the output what a template accepts and how it frames each kind of turn.
Every message has a text of its own, by which it can be found in the output.
"""

from dataclasses import replace

from warmturn.chat.conversation import Message, ToolCall

THOUGHT = "ProbeThought"
_FUNCTION = "probe"
_CALL_ID = "call12345"  # some templates insist on nine letters or digits

SYSTEM = Message("system", ("ProbeSystem",))
USER = Message("user", ("ProbeUser",))
ANSWER = Message("assistant", ("ProbeAnswer",))
CALL = Message("assistant", ("",), THOUGHT, (ToolCall(_FUNCTION, {}, _CALL_ID),))
RESULT = Message("tool", ("ProbeResult",), tool_call_id=_CALL_ID)

# A call and its result with every optional field, and the tool that is called. With these, a
# template shows the whole of its notation for calls.
FULL_CALL = replace(CALL, tool_calls=(ToolCall(_FUNCTION, {"key": "value"}, _CALL_ID),))
FULL_RESULT = replace(RESULT, name=_FUNCTION)
TOOL = {
    "type": "function",
    "function": {
        "name": _FUNCTION,
        "description": "A probe",
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key"}},
        },
    },
}


def with_text(message: Message, text: str) -> Message:
    """Return a copy of `message` whose content is `text`."""
    return replace(message, parts=(text,))
