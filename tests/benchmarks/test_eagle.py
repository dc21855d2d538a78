"""The script that trains an EAGLE-3 head, and its benchmark, on a tiny model."""

import pytest
import torch
from serving import VOCAB, save_model
from speculators_reference import _package

from benchmarks.eagle import conversations, measure, train
from benchmarks.eagle.corpus import read_conversations
from benchmarks.eagle.objective import DEPTH, draft_rounds


def test_a_reply_is_cut_where_it_begins_to_repeat_itself():
    sentence = list(range(100, 120))
    assert measure.before_loop([1, 2, *sentence, 3, *sentence, 4]) == 23
    assert measure.before_loop([*sentence, *sentence[:11], 5]) == 32


@pytest.mark.slow
def test_a_head_learns_and_is_the_same_in_speculators_and_after_a_restore(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "llama", "qwen2_5").folder
    monkeypatch.setattr(conversations, "_USER_TOKENS", 4)
    monkeypatch.setattr(conversations, "_REPLY_TOKENS", 24)
    heads = []
    save_head = train.save_head
    monkeypatch.setattr(train, "save_head", lambda *args: (heads.append(args[1]), save_head(*args)))
    flags = ["--folder", str(tmp_path), "--shards", "1", "--epochs", "100", "--mlp-width", "128"]
    train.main([str(model), *flags, "--conversations", "4", "--draft-vocabulary", "500"])

    # Three conversations are few enough to learn by heart, so the drafts go to every depth.
    rows = read_conversations([tmp_path / "text" / "000.safetensors"])[1]
    reference = load_in_speculators(tmp_path / "head")
    vocabulary = reference.t2d.nonzero()[:, 0]
    assert len(vocabulary) == 500 < VOCAB
    assert (reference.d2t + torch.arange(500)).equal(vocabulary)
    expected = []
    tokens = rows.tokens[None]
    with (
        torch.no_grad(),
        reference.lm_head.register_forward_hook(lambda _, x, logits: expected.append(logits[0])),
    ):
        reference(rows.states_before[None].float(), tokens, 0 * tokens, ttt_steps=DEPTH)
        rounds = list(draft_rounds(heads[-1], rows, vocabulary, torch.zeros(500)))
    assert rounds[0].right.float().mean() > 0.5
    assert len(rounds) == DEPTH
    for depth, drafts in enumerate(rounds):
        # The saved weights are rounded to bfloat16.
        torch.testing.assert_close(
            drafts.logits, expected[depth][drafts.rows - depth], atol=0.2, rtol=0
        )

    monkeypatch.setattr(measure, "PROMPTS", {"chat": ["read the file"]})
    monkeypatch.setattr(measure, "_REPLY_TOKENS", 16)
    tasks = measure.make_tasks(model)
    cold, restored = (
        measure.count_accepted(model, tmp_path / "head", tasks, tmp_path / "cache")
        for _ in range(2)
    )
    assert cold.same and restored.same
    assert cold.restored == 0 < restored.restored
    assert cold.counts == restored.counts != [(0, 0)]

    with pytest.raises(SystemExit):  # text that was made in another way is not mixed in
        train.main([str(model), *flags, "--conversations", "5"])


def load_in_speculators(folder):
    package = _package()
    config = package.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    return package.SpeculatorModel.from_pretrained(folder, config=config).float().eval()
