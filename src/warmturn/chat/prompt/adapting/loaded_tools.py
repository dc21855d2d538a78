"""Shows tools in the message that makes them available, so the top of the prompt stays the same."""

import json
from collections import Counter
from collections.abc import Sequence

from warmturn.chat import probes
from warmturn.chat.prompt.fields import Fields
from warmturn.chat.prompt.renderer import Renderer
from warmturn.chat.prompt.sampled_markers import ReplyMarkers
from warmturn.chat.searching import any_of

_HEADER = "These tools can now be called:"


def list_tools(tools: Sequence[Fields]) -> str:
    """Return the tools as JSON, for a model that has been told how to call one."""
    return "\n".join([_HEADER, *(json.dumps(tool, ensure_ascii=False) for tool in tools)])


def introduce_tools(tools: Sequence[Fields], renderer: Renderer, tags: ReplyMarkers) -> str:
    """Return, stamped, the lines that the template adds to a prompt when it has these tools.

    They say how to call a tool, which a prompt with no tools at its top has not yet done. Markers
    that a reply cannot have are taken out, so that the lines fit inside a message.
    """
    markers = renderer.markers
    messages = [probes.SYSTEM, probes.USER]
    framing = [markers.stamp(each) for each in markers.spellings.values() if each not in tags.all]
    separators = any_of([*framing, *(message.parts[0] for message in messages)])

    def lines(shown: Sequence[Fields]) -> list[str]:
        return separators.sub("\n", renderer.probe(messages, list(shown))).split("\n")

    usual = Counter(filter(None, lines([])))
    added = []
    for line in lines(tools):
        if usual[line]:
            usual[line] -= 1
        else:
            added.append(line)
    return "\n".join(added).strip()
