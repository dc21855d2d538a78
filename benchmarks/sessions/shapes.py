"""The nine shapes of session that agents produce."""

from benchmarks.sessions.player import Player


def tool_loop(player: Player) -> None:
    """Each prompt extends the one before by a tool call and its result."""
    player.call_tools(player.script.opening(), 5)


def retry(player: Player) -> None:
    """The same prompt is sent twice."""
    messages = player.call_tools(player.script.opening(), 1)
    player.send(messages)


def thinking_dropped(player: Player) -> None:
    """A new user message makes the template drop the reasoning of the turns before it."""
    messages = player.call_tools(player.script.opening(), 3)
    player.call_tools([*messages, player.script.answer(), player.script.user()], 1)


def rewind(player: Player) -> None:
    """The session goes back to its first tool result, and takes another path from there."""
    messages = player.call_tools(player.script.opening(), 4)
    player.send(messages[:4] + player.script.tool_step())


def old_result_cleared(player: Player) -> None:
    """The agent saves context by emptying the third of five tool results."""
    messages = player.script.opening()
    for _ in range(5):
        messages += player.script.tool_step()
    player.send(messages)
    results = [message for message in messages if message["role"] == "tool"]
    results[2]["content"] = "[cleared]"
    player.send(messages + player.script.tool_step())


def sub_agents(player: Player) -> None:
    """Four sessions with the same system prompt run one after another."""
    system = player.script.opening()[0]
    for _ in range(4):
        player.call_tools([system, player.script.user()], 1)


def cold_fan_out(player: Player) -> None:
    """Four sessions with the same new system prompt start at the same moment."""
    system = player.script.opening()[0]
    conversations = [[system, player.script.user()] for _ in range(4)]
    player.send(*conversations)


def interleaved(player: Player) -> None:
    """Six unrelated sessions take turns."""
    sessions = [player.script.opening(system_words=200) for _ in range(6)]
    for _ in range(2):
        for messages in sessions:
            player.send(messages)
            messages.extend(player.script.tool_step())


def restart(player: Player) -> None:
    """The server restarts between two turns."""
    messages = player.call_tools(player.script.opening(), 1)
    player.restart_server()
    player.send(messages + player.script.tool_step())


SHAPES = {
    shape.__name__: shape
    for shape in (
        tool_loop,
        retry,
        thinking_dropped,
        rewind,
        old_result_cleared,
        sub_agents,
        cold_fan_out,
        interleaved,
        restart,
    )
}
