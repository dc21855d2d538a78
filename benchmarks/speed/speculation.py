"""Compares n-gram speculation with none, on a reply that repeats a file and on prose."""

from difflib import SequenceMatcher
from pathlib import Path
from statistics import median

from transformers import AutoTokenizer

from benchmarks.common.client import REPEATS, Client

TOKENS = 160
SHORTEST_COPY = 20  # characters that a reply must share with the prompt to count as copied
FILE = '''import csv
from pathlib import Path


def load_orders(path):
    """Read one order from each line of a CSV file."""
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def total_by_customer(orders):
    totals = {}
    for order in orders:
        price = float(order["price"]) * int(order["quantity"])
        totals[order["customer"]] = totals.get(order["customer"], 0) + price
    return totals


def main():
    totals = total_by_customer(load_orders("orders.csv"))
    for customer, amount in sorted(totals.items()):
        print(f"{customer}: {amount:.2f}")
'''
# What the user says, and how the reply begins.
TASKS = {
    "copy": (f"Repeat this file exactly.\n\n```python\n{FILE}```", "```python\nimport csv"),
    "prose": ("Explain in a few paragraphs how rivers shape the land around them.", ""),
}


def compare(model: Path, plain: Client, ngram: Client) -> dict[str, dict[str, float]]:
    """Return each task's rates. The servers take turns, so the machine's drift falls on both."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    results = {}
    for task, (question, opening) in TASKS.items():
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(f"{text}{opening}", add_special_tokens=False)
        undrafted = []
        drafted = []
        for turn in range(REPEATS):
            # Each turn has a new salt, so that no reply is drafted from an earlier one.
            undrafted.append(plain.complete(prompt, TOKENS, cache_salt=str(turn)))
            drafted.append(ngram.complete(prompt, TOKENS, cache_salt=str(turn)))
        results[task] = {
            "plain": median(reply.decode_rate for reply in undrafted),
            "ngram": median(reply.decode_rate for reply in drafted),
            "tokens": drafted[0].tokens,
            "copied": _share_copied(question, drafted[0].text),
            "same": [reply.text for reply in undrafted] == [reply.text for reply in drafted],
        }
    return results


def _share_copied(question: str, reply: str) -> float:
    matches = SequenceMatcher(None, question, reply, autojunk=False).get_matching_blocks()
    return sum(match.size for match in matches if match.size >= SHORTEST_COPY) / len(reply)
