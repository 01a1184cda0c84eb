"""`lm-eval` and `guidellm`, as they are published, against a split cluster. A model wrote the tasks' data."""

import json
import os
import shutil
import subprocess

import pytest

from kvrelay.checkpoint.files import find_model
from tests.support.cluster import cluster
from tests.support.models import SMOLLM

pytestmark = pytest.mark.long

QUESTIONS = [  # the first answer is right
    ("What is the capital of France?", "Paris", "Rome", "Madrid"),
    ("How many legs does a spider have?", "Eight", "Six", "Four"),
    ("Which planet is nearest to the sun?", "Mercury", "Earth", "Jupiter"),
    ("What do bees make?", "Honey", "Milk", "Silk"),
    ("What is 7 times 8?", "56", "54", "64"),
    ("What is 2 plus 2?", "4", "5", "22"),
    ("Which is the largest ocean?", "The Pacific", "The Atlantic", "The Arctic"),
    ("What colour do blue and yellow paint make?", "Green", "Purple", "Orange"),
    ("Who wrote Hamlet?", "William Shakespeare", "Charles Dickens", "Jane Austen"),
    ("What is the Japanese word for water?", "水", "火", "山"),
    ("Which day comes after Monday?", "Tuesday", "Sunday", "Friday"),
    ("What is the capital of Australia?", "Canberra", "Sydney", "Melbourne"),
]
TEXTS = [
    "The ferry left at dawn, and by noon the island was a grey line behind the gulls.",
    "Stir the flour into the butter, add the milk a little at a time, and season with salt. " * 8,
    "def mean(values):\n    return sum(values) / len(values)\n",
    "Le café était fermé, so we walked on to the 駅 in the rain 🙂",
]
ASKED = {"doc_to_text": "Question: {{question}}\nAnswer:"}
TASKS = {
    "choose": ASKED | {"output_type": "multiple_choice", "doc_to_choice": "answers", "doc_to_target": 0},
    "answer": ASKED
    | {
        "output_type": "generate_until",
        "doc_to_target": " {{answers[0]}}",
        "generation_kwargs": {"until": ["\n", "."], "do_sample": False, "max_gen_toks": 16},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
}


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name} on the PATH (see docs/reference/sampling.md)")


def run(folder, *command):
    offline = dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "OMP_NUM_THREADS"], "1")
    subprocess.run(command, cwd=folder, env=os.environ | offline | {"HF_HOME": str(folder / "cache")}, check=True)


@pytest.fixture(scope="module")
def model():
    return find_model(SMOLLM, weights=True)


@pytest.fixture(scope="module")
def smollm(model):
    with cluster(model) as client:
        yield client
        client.assert_clean()
        client.assert_no_fallback()
        assert client.total("kv_bytes_received")


def write_tasks(folder):
    questions = [{"question": question, "answers": answers} for question, *answers in QUESTIONS]
    for name, task in TASKS.items():
        data, rows = folder / f"{name}.jsonl", [{"text": text} for text in TEXTS] if name == "read" else questions
        data.write_text("\n".join(map(json.dumps, rows)))
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | source | task))


def evaluate(lm_eval, folder, backend, arguments):
    """The scores, and all that the model said for them."""
    tasks = ["--tasks", ",".join(TASKS), "--include_path", folder, "--batch_size", "4", "--device", "cpu"]
    run(folder, lm_eval, "run", "--model", backend, "--model_args", arguments, *tasks, "--log_samples", "-o", backend)
    [report] = (folder / backend).rglob("results_*.json")
    results = json.loads(report.read_text())["results"]
    scores = {(task, name): value for task in TASKS for name, value in results[task].items() if name.endswith(",none")}
    lines = [line for path in sorted(report.parent.glob("samples_*")) for line in path.read_text().splitlines()]
    return scores, [*leaves([json.loads(line)["filtered_resps"] for line in lines])]


def leaves(value):
    if isinstance(value, list):
        yield from (leaf for each in value for leaf in leaves(each))
    else:
        yield float(value) if value.startswith("-") and value[1:2].isdigit() else value  # logprobs are saved as text


def nearly(value):
    return value if isinstance(value, str) else pytest.approx(value, rel=1e-4, abs=1e-3)


@pytest.mark.timeout(900)
def test_lm_eval_scores_as_with_its_own_backend(request, model, tmp_path):
    lm_eval = program("lm-eval")
    write_tasks(tmp_path)
    url = request.getfixturevalue("smollm").url
    ours = evaluate(lm_eval, tmp_path, "local-completions", f"model={model},base_url={url}/v1/completions")
    theirs = evaluate(lm_eval, tmp_path, "hf", f"pretrained={model},dtype=float32")
    print(ours[0], theirs[0], sep="\n")
    assert len(ours[1]) == len(QUESTIONS) * 7 + len(TEXTS)
    assert ours[1] == [*map(nearly, theirs[1])]
    assert ours[0] == {name: nearly(score) for name, score in theirs[0].items()}


def test_guidellm_gets_every_token_that_it_asks_for(request, tmp_path):
    guidellm = program("guidellm")
    flags = {
        "backend": f"kind=openai_http,target={request.getfixturevalue('smollm').url}",
        "profile": "kind=concurrent,streams=4",
        "data": "kind=synthetic_text,prompt_tokens=64,output_tokens=16",
        "constraint": "kind=max_requests,count=12",
        "output": "kind=json,path=report.json",
    }
    run(tmp_path, guidellm, "run", "--disable-progress", *(f"--{name}={value}" for name, value in flags.items()))
    [benchmark] = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [each["output_tokens"] for each in requests["successful"]] == [16] * 12
