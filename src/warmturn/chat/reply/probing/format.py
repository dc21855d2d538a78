"""Finds a template's whole reply format, and checks that its calls can be read back."""

import json
import logging
import re
from collections.abc import Collection
from dataclasses import replace

from warmturn.chat.prompt.template import Template
from warmturn.chat.reply.answer import AnswerReader
from warmturn.chat.reply.formats import THINK_TAGS, THINKING_WORD, ReplyFormat
from warmturn.chat.reply.parsing import Piece
from warmturn.chat.reply.probing.calls import FoundCalls, find_calls
from warmturn.chat.reply.probing.samples import ARGUMENTS, FUNCTIONS, TEXT, THOUGHT, Samples
from warmturn.chat.tools import frames
from warmturn.chat.tools.calls import Call, ReplyRules
from warmturn.chat.tools.frames import ID, INDEX, NAME
from warmturn.chat.tools.scanner import Scanner, finish

log = logging.getLogger(__name__)

_GEMMA_THINK_TAGS = ("<|channel>thought", "<channel|>")
_MAX_OPENING_ATOMS = 4


def find_format(template: Template, end_markers: Collection[str]) -> ReplyFormat:
    """Return what the template shows of its model's replies.

    `end_markers` are the spellings of the tokens at which a reply ends.
    """
    try:
        return _find_format(template, end_markers)
    except Exception as error:  # a template can write anything, and the model can still chat
        log.warning("The chat template's replies could not be made sense of: %r", error)
        return ReplyFormat()


def _find_format(template: Template, end_markers: Collection[str]) -> ReplyFormat:
    samples = Samples(template, end_markers)
    calls = find_calls(samples) if template.has_call_notation else None
    if calls and "to=functions." in calls.notation.head and "<|channel|>" in calls.notation.head:
        notation = replace(calls.notation, tail="", closing="")
        return ReplyFormat(notation, can_think=True, is_harmony=True)
    reply_format = _with_text_tags(samples, calls, _with_reasoning(samples, calls))
    if calls is None:
        return reply_format
    with_calls = replace(reply_format, notation=calls.notation)
    return with_calls if _reads_back(calls.sample, with_calls) else reply_format


def _with_reasoning(samples: Samples, calls: FoundCalls | None) -> ReplyFormat:
    """Return a format that has the template's markers of reasoning."""
    with_text = samples.calls(ARGUMENTS, text=TEXT, thought=THOUGHT)
    if not re.search(f"{THOUGHT}.*{TEXT}", with_text.partition(NAME)[0], re.DOTALL):
        with_text = samples.answer(THOUGHT)
    to_text, has_text, _ = with_text.partition(THOUGHT)[2].partition(TEXT)
    to_call = calls.after_thought if calls else None
    gaps = [gap for gap in (to_text if has_text else None, to_call) if gap and gap.strip()]
    if not gaps:
        return _with_unrendered_reasoning(samples, calls)
    sample = with_text if has_text else samples.calls(ARGUMENTS, thought=THOUGHT)
    before = sample.partition(THOUGHT)[0]
    closing = frames.common_start(gaps[0].lstrip(), gaps[-1].lstrip()).rstrip()
    opening = samples.without_prompt(before).strip() or _last_opening(before)
    if not (frames.has_tag(opening) and frames.has_tag(closing)):
        return _with_unrendered_reasoning(samples, calls)
    return ReplyFormat(
        think_markers=(opening, closing),
        can_think=True,
        before_reasoning=frames.trailing_space(before),
        after_reasoning=frames.leading_space(gaps[0]),
        before_text=frames.leading_space(gaps[0].partition(closing)[2]),
    )


def _last_opening(text: str) -> str:
    """Return the marker at the end of a prompt that has opened reasoning."""
    atoms = frames.atoms(text.rstrip())
    for count in range(1, _MAX_OPENING_ATOMS + 1):
        end = "".join(atoms[-count:])
        if frames.TAG.match(end) and THINKING_WORD.search(end):
            return end
    return "".join(atoms[-1:])


def _with_unrendered_reasoning(samples: Samples, calls: FoundCalls | None) -> ReplyFormat:
    """Return a format for a template that leaves the reasoning out of a history."""
    if calls and "<|tool_call>" in calls.notation.head:
        # Gemma 4's first template, which GGUF files still hold, never names these.
        return ReplyFormat(think_markers=_GEMMA_THINK_TAGS, can_think=True, before_text="")
    # The instructions may tell the model to think, or the prompt may open its reasoning.
    tags = [tag for tag in frames.TAG.findall(samples.whole_prompt) if THINKING_WORD.search(tag)]
    for closing in tags:
        opening = closing.replace("/", "")
        if opening != closing and opening in tags:
            return ReplyFormat(think_markers=(opening, closing), can_think=True)
    return ReplyFormat(can_think=THINK_TAGS[0] in tags)


def _with_text_tags(
    samples: Samples, calls: FoundCalls | None, reply_format: ReplyFormat
) -> ReplyFormat:
    """Return the format with what the template puts around a reply's visible text."""
    opening_thought, closing_thought = reply_format.think_markers
    before_answer, has_answer, after_answer = samples.answer().partition(TEXT)
    before_preamble, has_preamble, _ = samples.calls(ARGUMENTS, text=TEXT).partition(TEXT)
    after_text = (calls and calls.after_text) or ""
    leads = [before_answer] if has_answer else []
    if has_preamble and calls and calls.after_text is not None:
        leads.append(before_preamble)
    openings = []
    for lead in leads:
        opening = samples.without_prompt(lead).rpartition(closing_thought)[2]
        opening = opening.replace(opening_thought, "")
        if opening.strip():
            openings.append(opening.lstrip())
    closings = [(samples.before_end(after_answer) or "").strip(), after_text.strip()]
    if openings and not THINKING_WORD.search(closing_thought):
        closings.append(closing_thought)  # text and reasoning are messages that end alike
    return replace(
        reply_format,
        after_text=after_text,
        text_openings=tuple(dict.fromkeys(openings)),
        text_closings=tuple(dict.fromkeys(filter(frames.has_tag, closings))),
    )


def _reads_back(sample: str, reply_format: ReplyFormat) -> bool:
    """Return whether a call that the template renders is read as that call, and nothing else."""
    written = sample.replace(NAME, FUNCTIONS[0]).replace(ID, "id").replace(INDEX, "0")
    pieces: list[Piece] = []
    rules = ReplyRules(dict.fromkeys(FUNCTIONS))
    finish(AnswerReader(reply_format, rules, Scanner.of(written), pieces.append).read())
    found = [piece for piece in pieces if isinstance(piece, Call)]
    return [(name, json.loads(text)) for name, text in found] == [(FUNCTIONS[0], ARGUMENTS)]
