"""Compare CacheBlend with a full prefill: the time to the first token, and the answers' accuracy.

    python -m benchmarks.blend HuggingFaceTB/SmolLM2-360M-Instruct time
    python -m benchmarks.blend HuggingFaceTB/SmolLM2-360M-Instruct accuracy

Each prompt has six generated documents, one about each person, and then a question. A blended
prompt has them in another order than the one in which the server first saw them.
"""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.common.cli import argument_parser, table_head, table_row
from benchmarks.common.client import Client, Reply, Vocabulary
from benchmarks.common.servers import SERVE_HELP, serving, warmturn_command
from warmturn.models import find_model

DOCUMENTS = 6
FULL = "Full prefill"
FIRST_SIGHT = "First sight of the chunks"

_ANSWER_TOKENS = 2
_NAMES = "Alice Bruno Clara David Elena Felix Grace Henry Irene Jacob Karen Lucas Maria Oscar"
_FILLER = (
    "On most {day}s, {name} gets up early and spends an hour {task}.",
    "{name} has often said that {task} is the best way to end a {weather} week.",
    "Last {day}, the weather was {weather}, so {name} put off {task} until the evening.",
    "People who know {name} say that a {weather} {day} is always given to {task}.",
    "For some years now, {name} has kept notes about {task}, and reads them every {day}.",
    "Whenever a {day} turns out {weather}, {name} thinks about {task} again.",
)
_FILLER_WORDS = {
    "day": ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"),
    "weather": ("rainy", "windy", "quiet", "sunny", "cold", "foggy", "warm"),
    "task": (
        "reading old letters",
        "tidying the kitchen",
        "walking along the river",
        "listening to the radio",
        "writing a diary",
        "mending the fence",
        "sorting photographs",
        "baking bread",
    ),
}


class Fact(NamedTuple):
    statement: str  # what comes between the person and the value
    question: str
    values: str


_FACTS = (
    Fact("lives in", "Where does {} live?", "Paris Tokyo Cairo Berlin Sydney Madrid Dublin Boston"),
    Fact("works as a", "What is the job of {}?", "nurse pilot lawyer farmer chef dentist judge"),
    Fact("plays the", "What instrument does {} play?", "piano violin flute guitar trumpet drums"),
)


class Question(NamedTuple):
    text: str
    answer_start: str  # the reply continues this, so that its first word is the answer
    answer: str
    chunks: int  # how many documents it takes to answer


@dataclass(frozen=True)
class Case:
    documents: list[str]
    questions: list[Question]


def make_case(seed: int, tokens: int, tokenizer: Any) -> Case:
    """Return documents of about this many tokens, and two questions about each person."""
    rng = random.Random(seed)
    names = rng.sample(_NAMES.split(), DOCUMENTS)
    values = {fact: rng.sample(fact.values.split(), DOCUMENTS) for fact in _FACTS}
    documents = []
    questions = []
    for person, name in enumerate(names):
        friend = (person + 1) % DOCUMENTS
        sentences = [f"{name} {fact.statement} {values[fact][person]}." for fact in _FACTS]
        sentences.append(f"The best friend of {name} is {names[friend]}.")
        while len(tokenizer.encode(" ".join(sentences))) < tokens - 10:
            words = {kind: rng.choice(choices) for kind, choices in _FILLER_WORDS.items()}
            sentences.append(rng.choice(_FILLER).format(name=name, **words))
        rng.shuffle(sentences)
        documents.append(" ".join(sentences))
        for subject, about, chunks in ((name, person, 1), (f"{name}'s best friend", friend, 2)):
            fact = rng.choice(_FACTS)
            start = f"{subject} {fact.statement}"
            text = fact.question.format(subject)
            questions.append(Question(text, start, values[fact][about], chunks))
    return Case(documents, questions)


def reordered(documents: list[str], seed: int) -> list[str]:
    """Return the documents in an order that leaves none in its place."""
    rng = random.Random(seed)
    while True:
        order = rng.sample(documents, len(documents))
        if all(new != old for new, old in zip(order, documents, strict=True)):
            return order


class Asker:
    """Sends a question over some documents, in the model's chat template."""

    def __init__(self, client: Client, tokenizer: Any) -> None:
        self._client = client
        self.tokenizer = tokenizer

    def ask(
        self, documents: list[str], question: Question, share: float | None, salt: str
    ) -> Reply:
        """With no `share`, the request is an exact one."""
        parts = ["Read these documents, and answer the question.", *documents, question.text]
        messages = [{"role": "user", "content": "\n\n".join(parts)}]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False
        )
        prompt = self.tokenizer.encode(text + question.answer_start, add_special_tokens=False)
        blend = None if share is None else {"chunks": documents, "recompute": share}
        bias = self._client.vocabulary.bias
        return self._client.complete(
            prompt, _ANSWER_TOKENS, blend=blend, cache_salt=salt, logit_bias=bias
        )


def _label(share: float) -> str:
    return f"Blended, recompute {share:g}"


def time_first_tokens(
    asker: Asker, cases: int, tokens: int, shares: Sequence[float]
) -> dict[str, list[Reply]]:
    """Return each kind of request's replies. A full prefill has a salt of its own."""
    replies = defaultdict(list)
    for seed in range(cases):
        case = make_case(seed, tokens, asker.tokenizer)
        question = case.questions[0]
        order = reordered(case.documents, seed)
        replies[FULL].append(asker.ask(order, question, None, f"time, full {seed}"))
        salt = f"time {seed}"
        replies[FIRST_SIGHT].append(asker.ask(case.documents, question, shares[0], salt))
        for share in sorted(shares):
            replies[_label(share)].append(asker.ask(order, question, share, salt))
    return replies


class Answer(NamedTuple):
    question: Question
    word: str


def collect_answers(
    asker: Asker, cases: int, tokens: int, shares: Sequence[float]
) -> dict[str, list[Answer]]:
    """Return each kind of request's answers, in the same order of questions."""
    answers = defaultdict(list)
    kinds = {FULL: None} | {_label(share): share for share in sorted(shares)}
    for seed in range(cases):
        case = make_case(seed, tokens, asker.tokenizer)
        salt = f"accuracy {seed}"
        asker.ask(case.documents, case.questions[0], 0, salt)
        order = reordered(case.documents, seed)
        for label, share in kinds.items():
            for question in case.questions:
                words = re.findall(r"\w+", asker.ask(order, question, share, salt).text)
                answers[label].append(Answer(question, words[0] if words else ""))
    return answers


def _print_times(replies: dict[str, list[Reply]]) -> None:
    seconds = {
        label: median(reply.times[0] - reply.sent for reply in each)
        for label, each in replies.items()
    }
    print(table_head(["Request", "Tokens not restored", "First token, s", "Times sooner"]))
    for label, each in replies.items():
        computed = round(median(reply.computed for reply in each))
        gain = seconds[FULL] / seconds[label]
        print(table_row([label, computed, f"{seconds[label]:.2f}", f"{gain:.2f}"]))


def _print_accuracy(answers: dict[str, list[Answer]]) -> None:
    print(f"{len(answers[FULL]) // 2} questions of each kind")
    print(table_head(["Request", "One document", "Two documents", "Same as the full prefill"]))
    for label, each in answers.items():
        right = [
            mean(word == question.answer for question, word in each if question.chunks == chunks)
            for chunks in (1, 2)
        ]
        same = mean(own == full for own, full in zip(each, answers[FULL], strict=True))
        print(table_row([label, *(f"{value:.0%}" for value in (*right, same))]))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("measure", choices=["time", "accuracy"])
    parser.add_argument("--tokens", type=int, default=500, help="in each document")
    parser.add_argument("--cases", type=int, default=3, help="sets of six documents")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        default=[0.15, 0, 0.5],
        help="to recompute. The first sight is timed with the first",
    )
    parser.add_argument("--serve", default=warmturn_command("--disk-cache", "0"), help=SERVE_HELP)
    arguments = parser.parse_args()
    folder = find_model(arguments.model)
    workload = (arguments.cases, arguments.tokens, arguments.shares)
    with serving(arguments.serve, folder) as server:
        asker = Asker(Client(server, Vocabulary(folder)), AutoTokenizer.from_pretrained(folder))
        if arguments.measure == "time":
            _print_times(time_first_tokens(asker, *workload))
        else:
            _print_accuracy(collect_answers(asker, *workload))


if __name__ == "__main__":
    main()
