"""Builds a tiny chat model's folder, and prompts of token ids as its template renders them."""

import json
import random

import tokenizers
import transformers

TEMPLATE = (
    "{% for m in messages %}<|im_start|> {{ m.role }} {{ m.content }} <|im_end|> {% endfor %}"
    "{% if add_generation_prompt %}<|im_start|> assistant{% endif %}"
)
START, END, SYSTEM, USER, ASSISTANT = range(1, 6)
MAX_TOKENS = 8192


def save_model(folder, weight_bytes=0):
    """Write a word-level tokenizer, a config and a file of zero weights. Return the path."""
    words = ["?", "<|im_start|>", "<|im_end|>", "system", "user", "assistant", "A", "Left", "right"]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(words[1:3])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 32000}
    config |= {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 3}
    config |= {"max_position_embeddings": MAX_TOKENS}
    (folder / "config.json").write_text(json.dumps(config))
    tensor = {"dtype": "U8", "shape": [weight_bytes], "data_offsets": [0, weight_bytes]}
    header = json.dumps({"weight": tensor} if weight_bytes else {}).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(weight_bytes)
    (folder / "model.safetensors").write_bytes(data)
    return str(folder)


def edit_weights(folder):
    """Change one byte of the weights, in place."""
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(40_000)
        file.write(b"\1")


def message(role, length, seed):
    """Return the tokens of a message with `length` random words."""
    return [START, role, *random.Random(seed).choices(range(10, 30000), k=length), END]


def asking(*messages):
    """Return the prompt that asks the assistant to reply to these messages."""
    return [token for tokens in messages for token in tokens] + [START, ASSISTANT]


def prefix_hashes(tokens):
    """Return a hash of each prefix, from the empty one. The rigs use these as the model's state."""
    hashes = [1]
    for token in tokens:
        hashes.append((hashes[-1] * 1_000_003 + token) % (2**61 - 1))
    return hashes


def forking(seed, count):
    """Yield prompts that continue, edit and repeat earlier ones."""
    rng = random.Random(seed)
    histories = [[message(SYSTEM, 150, seed)]]
    for _ in range(count):
        old = rng.choice(histories[-8:])
        kept = old[: rng.choice([len(old), len(old), rng.randint(1, len(old))])][:7]
        added = message(USER, rng.choice([5, 60, 250]), rng.random())
        histories.append([*kept, added] if rng.random() > 0.1 else kept)
        yield asking(*histories[-1])


def skewed(rounds):
    """Yield four sessions that always return, among one-off prompts that evict them under LRU.

    Each prompt is paired with whether it belongs to one of the sessions.
    """
    histories = [[message(USER, 400, seed)] for seed in range(4)]
    for number in range(rounds):
        for index, history in enumerate(histories):
            history.append(message(USER, 3, f"{number} {index}"))
            yield True, asking(*history)[:-2]
            for extra in range(2):
                yield False, asking(message(USER, 400, f"{number} {index} {extra}"))
