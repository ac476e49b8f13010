"""Pretrained transformers: speed beside each peer, agreement with transformers, and peak memory.

`encode` is all-MiniLM-L6-v2 on one sentence a call, beside onnxruntime. `generate` is distilgpt2's
48 greedy tokens, beside transformers. Each contestant has a process, and they take turns.
"""

import argparse
import functools
import multiprocessing
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import deeplayer as dl
from benchmarks.measure import megabytes, reset_peak_memory, seconds, settle, verdict
from deeplayer.datasets import read_labelled_text
from deeplayer.interop.huggingface import load

MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
MODELS = [MINILM, "google-bert/bert-base-uncased", GPT2, "HuggingFaceTB/SmolLM2-135M-Instruct"]
PROMPT, TOKEN_COUNT, SENTENCE_COUNT = "The history of the printing press begins with", 48, 100
TARGETS = {"encode": ("onnxruntime", 1.0, 1.6), "generate": ("transformers", 1.3, 2.0)}


def tokenize(name: str, texts: list[str]) -> list[Any]:
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    tokenizer.no_padding()
    return [np.array([tokenizer.encode(text).ids]) for text in texts]


@functools.cache
def prepare_call(contestant: str, workload: str) -> Callable[[Any], Any]:
    if contestant == "deeplayer" and workload == "encode":
        return dl.compile(load(MINILM))
    if contestant == "deeplayer":
        return functools.partial(dl.generate, load(GPT2), token_count=TOKEN_COUNT)
    if contestant == "onnxruntime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = dl.get_num_threads()
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        session = onnxruntime.InferenceSession(path, options)
        names = "input_ids", "attention_mask", "token_type_ids"
        return lambda x: session.run(None, dict(zip(names, (x, x * 0 + 1, x * 0), strict=True)))[0]
    import torch
    import transformers

    torch.set_num_threads(dl.get_num_threads())
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    settings = {"max_new_tokens": TOKEN_COUNT, "do_sample": False, "eos_token_id": None}
    return torch.inference_mode()(lambda x: model.generate(torch.tensor(x), **settings).numpy())  # type: ignore[no-any-return]


def time_calls(contestant: str, workload: str, inputs: list[Any]) -> tuple[float, list[Any]]:
    call, results = prepare_call(contestant, workload), list[Any]()
    elapsed = seconds(lambda: results.extend(map(call, inputs)))
    settle()
    return elapsed, results


def create_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def compare_speed(workload: str, data: Path | None, round_count: int) -> bool:
    inputs, count = tokenize(GPT2, [PROMPT]), TOKEN_COUNT
    if workload == "encode":
        if data is None:
            raise SystemExit("encode needs --data")
        sentences = read_labelled_text(data / "sst" / "sst-dev.txt").sentences[:SENTENCE_COUNT]
        inputs, count = tokenize(MINILM, list(map(" ".join, sentences))), len(sentences)
    peer, must, goal = TARGETS[workload]
    with create_process() as ours, create_process() as theirs:
        pools = {"deeplayer": ours, peer: theirs}
        first, *rounds = [
            [
                pool.submit(time_calls, name, workload, inputs).result()
                for name, pool in pools.items()
            ]
            for _ in range(1 + round_count)
        ]
    times = [statistics.median(each[i][0] for each in rounds) / count * 1e6 for i in (0, 1)]
    gap = max(np.abs(a - b).max() for a, b in zip(first[0][1], first[1][1], strict=True))
    ratio = times[1] / times[0]
    print(
        f"{workload}: {times[0]:,.0f} µs, {peer} {times[1]:,.0f} µs, {ratio:.2f}× (must {must}×: "
        f"{verdict(ratio >= must)}; goal {goal}×: {verdict(ratio >= goal)}); largest difference "
        f"{gap:.1e}; first pass {first[0][0]:.1f} s, {peer} {first[1][0]:.1f} s"
    )
    return bool(gap < 1e-3)


def check_model(name: str) -> bool:
    [ids] = tokenize(name, [PROMPT])
    hf_hub_download(name, "model.safetensors")
    reset_peak_memory()
    before, model = megabytes("VmRSS"), load(name)
    peak = (megabytes() - before) * 1e6 / sum(x.nbytes for x in dl.parameters(model).values())
    import torch
    import transformers

    is_bert = transformers.AutoConfig.from_pretrained(name).model_type == "bert"
    kind: Any = transformers.AutoModel if is_bert else transformers.AutoModelForCausalLM
    expected = kind.from_pretrained(name, dtype=torch.float32)(torch.tensor(ids))[0]
    gap = np.abs(model(ids) - expected.detach().numpy()).max()
    print(
        f"{name}: largest difference {gap:.1e}; loading peaks at {peak:.2f}× the weights",
        flush=True,
    )
    return bool(gap < 1e-3 and peak <= 1.3)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=[*TARGETS, "agreement"])
    parser.add_argument("--data", type=Path, metavar="DIRECTORY", help="holds sst/")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--models", nargs="+", default=MODELS, help="for agreement")
    options = parser.parse_args()
    passed = [compare_speed(x, options.data, options.rounds) for x in options.tasks if x in TARGETS]
    for name in options.models if "agreement" in options.tasks else ():
        with create_process() as process:
            passed.append(process.submit(check_model, name).result())
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
