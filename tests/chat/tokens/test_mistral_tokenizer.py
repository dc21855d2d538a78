"""Some of Mistral's checkpoints have a tokenizer.json that splits words as Llama 3 does."""

import json

import pytest
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from warmturn.chat.tokens.formats.loading import load_tokenizer

# transformers mends only a vocabulary of more than 100,000 tokens.
VOCABULARY = {f"t{number}": number for number in range(4, 100_010)}


@pytest.mark.parametrize(
    ("model_type", "fourth_token", "words"),
    [
        ("mistral", "[INST]", ["read", "File"]),
        ("mistral", "<pad>", ["readFile"]),
        ("llama", "[INST]", ["readFile"]),
    ],
    ids=["Mistral's own", "another vocabulary", "another family"],
)
def test_only_mistrals_vocabulary_gets_mistrals_pattern(tmp_path, model_type, fourth_token, words):
    added = ["<unk>", "<s>", "</s>", fourth_token]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(added)} | VOCABULARY, []))
    backend.add_special_tokens(added)
    split = pre_tokenizers.Split(Regex(r"\p{L}+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split])
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    config = {"model_type": model_type, "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    # transformers 4 also lists the added tokens in the tokenizer's config.
    listed = {str(i): {"content": token, "special": True} for i, token in enumerate(added)}
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"added_tokens_decoder": listed}))

    pre_tokenizer = load_tokenizer(tmp_path).backend_tokenizer.pre_tokenizer
    assert [word for word, _ in pre_tokenizer.pre_tokenize_str("readFile")] == words
