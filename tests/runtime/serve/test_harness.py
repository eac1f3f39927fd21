"""lm-evaluation-harness scores a served bundle as it scores the checkpoint."""

import json

import pytest

pytestmark = pytest.mark.slow

QUESTIONS = [
    {"question": "The rain in Spain is", "choices": ["on the plain", "dry", "雨"], "answer": 0},
    {"question": "Two and two make", "choices": ["five", "four"], "answer": 1},
    {"question": "In the end there is a long, long road that leads to", "choices": ["the sea", "Rome"], "answer": 1},
]


def test_local_completions_gives_the_hf_back_ends_log_likelihoods(server, talking, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    (data := tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def scores(model, arguments, **more):
        tasks = TaskManager(include_path=str(tmp_path), include_defaults=False)
        results = lm_eval.simple_evaluate(model, arguments, ["quiz"], task_manager=tasks, batch_size=4, **more)
        return [pair for sample in results["samples"]["quiz"] for pair in sample["filtered_resps"]]

    served = scores("local-completions", f"base_url={server.url}/completions,model={talking[0]},max_length=160")
    direct = scores("hf", f"pretrained={talking[0]},dtype=float32", device="cpu")
    assert len(served) == 7 and [greedy for _, greedy in served] == [greedy for _, greedy in direct]
    print("largest difference", max(abs(ours[0] - theirs[0]) for ours, theirs in zip(served, direct, strict=True)))
    assert [score for score, _ in served] == pytest.approx([score for score, _ in direct], abs=1e-3)
