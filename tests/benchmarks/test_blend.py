"""The benchmark of blending, against a real server in this process."""

from types import SimpleNamespace

import pytest
from serving import live_server, save_model

from benchmarks import blend
from benchmarks.common.client import Client, Vocabulary


@pytest.mark.slow
def test_reordered_documents_hit_and_a_share_of_one_answers_as_a_full_prefill(tmp_path):
    model = save_model(tmp_path, "llama")
    with live_server(tmp_path) as live:
        server = SimpleNamespace(http=live.http, model_name="served")
        asker = blend.Asker(Client(server, Vocabulary(tmp_path)), model.tokenizer)
        replies = blend.time_first_tokens(asker, 1, 150, [0.15])
        answers = blend.collect_answers(asker, 1, 60, [1])
    [full], [first], [blended] = replies.values()
    assert blended.computed < full.computed / 2 < first.computed
    full_answers, blended_answers = answers.values()
    assert len(full_answers) == 2 * blend.DOCUMENTS
    assert blended_answers == full_answers
