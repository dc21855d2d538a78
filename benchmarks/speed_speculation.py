"""N-gram speculation against none, on a reply that repeats a file and on prose."""

from difflib import SequenceMatcher
from pathlib import Path
from statistics import median

from speed_client import REPEATS, Client
from transformers import AutoTokenizer

TOKENS = 160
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
    """The two servers take turns, so that the machine's drift falls on both."""
    tokenizer, results = AutoTokenizer.from_pretrained(model), {}
    for name, (question, opening) in TASKS.items():
        chat = [{"role": "user", "content": question}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompt = tokenizer.encode(text + opening, add_special_tokens=False)
        # A new salt each time: no reply may be drafted from an earlier one.
        pairs = [
            [client.complete(prompt, TOKENS, cache_salt=str(turn)) for client in (plain, ngram)]
            for turn in range(REPEATS)
        ]
        without, drafted = zip(*pairs, strict=True)
        reply = drafted[0]
        runs = SequenceMatcher(None, question, reply.text, autojunk=False).get_matching_blocks()
        results[name] = {
            "plain": median(each.rate for each in without),
            "ngram": median(each.rate for each in drafted),
            "tokens": reply.tokens,
            "copied": sum(run.size for run in runs if run.size >= 20) / len(reply.text),
            "same": all(a.text == b.text for a, b in pairs),
        }
    return results
