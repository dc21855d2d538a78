"""lm-eval scores SmolLM2 through the server as it does through transformers.

`make test-lm-eval` installs lm-eval, downloads the model, and runs this with no network.
"""

import json
import os
import subprocess

import pytest
from huggingface_hub import snapshot_download
from serving import live_server

LM_EVAL = os.environ.get("LM_EVAL")
pytestmark = pytest.mark.skipif(not LM_EVAL, reason="`make test-lm-eval` runs this")

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A sentence's beginning, its right ending, and two wrong ones.
FACTS = [
    ("The capital of France is", "Paris", "Madrid", "a kind of cheese"),
    ("Water freezes at a temperature of", "zero degrees Celsius", "ten metres", "90 degrees"),
    ("A spider has", "eight legs", "six legs", "two wings"),
    ("The opposite of hot is", "cold", "warm", "tall"),
    ("Seven times eight is", "56", "54", "78"),
    ("The largest planet of the solar system is", "Jupiter", "Mars", "the Moon"),
    ("In Python, a function is defined with the keyword", "def", "func", "lambda"),
    ("Bees make", "honey", "milk", "silk"),
    ("The German word for a street is", "Straße", "Tür", "Käse"),
    ("The capital of Australia is", "Canberra", "Sydney", "Melbourne"),
    ("A hexagon has", "six sides", "five sides", "eight sides"),
    ("The chemical symbol of gold is", "Au", "Ag", "Gd"),
    ("The day after Tuesday is", "Wednesday", "Monday", "Thursday"),
    ("A baby cat is called a", "kitten", "puppy", "calf"),
    ("The square root of 169 is", "13", "12", "14"),
    ("In Japanese, the word for a mountain is written", "山", "川", "木"),
]
TASKS = {
    "facts_choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    # Here `acc` is how often the right ending is also the greedy one.
    "facts_greedy": {
        "output_type": "loglikelihood",
        "doc_to_text": "start",
        "doc_to_target": "{{' ' + endings[0]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    },
    "facts_rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{start}} {{endings[0]}}.",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
}


def write_tasks(folder):
    data = folder / "facts.jsonl"
    rows = [json.dumps({"start": start, "endings": endings}) for start, *endings in FACTS]
    data.write_text("\n".join(rows))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    for name, task in TASKS.items():
        config = {"task": name, "test_split": "test", **source, **task}
        (folder / f"{name}.yaml").write_text(json.dumps(config))  # JSON is also YAML


def evaluate(folder, back_end, arguments):
    """Return each task's scores, and the log-likelihood of each of its requests."""
    output = folder / back_end
    command = [LM_EVAL, "run", "--model", back_end, "--model_args", arguments, "--device", "cpu"]
    command += ["--tasks", ",".join(TASKS), "--include_path", folder, "--batch_size", "4"]
    command += ["--log_samples", "--output_path", output]
    environment = {"HF_DATASETS_CACHE": str(folder / "datasets"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(command, env=os.environ | environment, check=True, timeout=900)

    [summary] = output.rglob("results_*.json")
    results = json.loads(summary.read_text())["results"]
    scores, likelihoods = {}, []
    for name, task in TASKS.items():
        for entry in task["metric_list"]:
            scores[f"{name} {entry['metric']}"] = results[name][f"{entry['metric']},none"]
        [samples] = output.rglob(f"samples_{name}_*.jsonl")
        for line in samples.read_text().splitlines():
            for answer in json.loads(line)["filtered_resps"]:
                likelihoods.append(float(answer[0] if isinstance(answer, list) else answer))
    return scores, likelihoods


def test_the_scores_are_those_of_the_transformers_back_end(tmp_path):
    model = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    write_tasks(tmp_path)
    wanted_scores, wanted = evaluate(tmp_path, "hf", f"pretrained={model},dtype=float32")
    with live_server(model) as live:
        # lm-eval cannot load a tokenizer for this name, so it must use the server's.
        arguments = f"model=served,base_url={live.http.base_url.join('/v1/completions')}"
        scores, likelihoods = evaluate(tmp_path, "local-completions", arguments)

    assert len(likelihoods) == len(wanted) == 5 * len(FACTS)
    worst = max(abs(ours - theirs) for ours, theirs in zip(likelihoods, wanted, strict=True))
    print(f"\nThe log-likelihoods differ by at most {worst:.1e}")
    for name, score in scores.items():
        print(f"{name}: {score:.6f} served, {wanted_scores[name]:.6f} with transformers")
        if "acc" in name:
            assert 0 < score == wanted_scores[name] < 1
        else:
            assert score == pytest.approx(wanted_scores[name], rel=1e-4)
    assert worst < 1e-3
