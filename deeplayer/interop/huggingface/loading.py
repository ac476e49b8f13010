"""`load`: from a model's name or directory to its pipeline."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

from deeplayer.backend.random import preserve_stream
from deeplayer.interop.huggingface.bert import build_bert
from deeplayer.interop.huggingface.config import Config, read_json
from deeplayer.interop.huggingface.errors import PretrainedModelError
from deeplayer.interop.huggingface.gpt2 import build_gpt2
from deeplayer.interop.huggingface.llama import build_llama
from deeplayer.interop.huggingface.settings import require_known_settings
from deeplayer.interop.huggingface.tensors import Tensors
from deeplayer_protocols import Chain

# For each model_type: its builder, the prefix of its tensors, and the classes whose result it has.
_FAMILIES: dict[str, tuple[Callable[..., Any], str, tuple[str, ...]]] = {
    "bert": (build_bert, "bert.", ("Bert",)),
    "gpt2": (build_gpt2, "transformer.", ("GPT2LMHead", "GPT2Model", "GPT2DoubleHeads")),
    "llama": (build_llama, "model.", ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel")),
}


def load(
    name_or_directory: str | os.PathLike[str],
    *,
    revision: str | None = None,
    token_types: bool = False,
    ignore_settings: Collection[str] = (),
) -> Any:
    """The float32 pipeline of a pretrained model, from token ids in an array or a `Ragged`.

    BERT gives hidden states, without its pooler or any task's head. With `token_types` it takes
    `(ids, types)`. GPT-2 and Llama give logits. A name is downloaded, at `revision`, by
    `huggingface_hub`, which keeps a cache. Only `config.json` and safetensors files are read.
    An unknown key of `config.json` is refused, unless it is one of `ignore_settings`.
    """
    directory = Path(name_or_directory).expanduser()
    find: Callable[[str], Path | None] = partial(_download, str(name_or_directory), revision)
    if directory.exists() or directory.is_absolute() or not isinstance(name_or_directory, str):
        os.listdir(directory)  # Python's errors name the path and the cause.
        find = partial(_find_local, directory)
    try:
        config = Config(read_json(_require_file(find, "config.json")))
        kind = config.get_choice("model_type", None, _FAMILIES)
        build, prefix, classes = _FAMILIES[kind]
        config.get(
            "architectures",
            [],
            lambda names: (
                isinstance(names, list) and all(str(x).startswith(classes) for x in names)
            ),
            f"names that start with {' or '.join(classes)}",
        )
        require_known_settings(config, kind, ignore_settings)
        if token_types and kind != "bert":
            raise PretrainedModelError(f"token_types=True is for BERT, and this model is {kind}")
        tensors = Tensors(_find_weights(find), prefix)
        with preserve_stream():
            return Chain(*build(config, tensors, *[True] * token_types))
    except PretrainedModelError as error:
        raise PretrainedModelError(f"{name_or_directory}: {error}") from None


def _find_local(directory: Path, name: str) -> Path | None:
    return directory / name if (directory / name).is_file() else None


def _download(repository: str, revision: str | None, name: str) -> Path | None:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise ImportError(
            f"{repository!r} is no directory, and a download needs huggingface_hub: in deeplayer's "
            "clone, run pip install '.[hub]'"
        ) from error
    try:
        return Path(hf_hub_download(repository, name, revision=revision))
    except errors.EntryNotFoundError as error:
        # Offline, a file that is not in the cache may be one that the model does not have.
        if isinstance(error, errors.LocalEntryNotFoundError) and name != "model.safetensors":
            raise
        return None


def _require_file(find: Callable[[str], Path | None], name: str) -> Path:
    if (path := find(name)) is None:
        raise PretrainedModelError(f"there is no file {name}")
    return path


def _find_weights(find: Callable[[str], Path | None]) -> list[Path]:
    if (path := find("model.safetensors")) is not None:
        return [path]
    if (index := find("model.safetensors.index.json")) is None:
        raise PretrainedModelError(
            "there is no model.safetensors, and pytorch_model.bin is a pickle, which is never "
            "read; transformers' save_pretrained converts it"
        )
    shards = read_json(index).get("weight_map")
    names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise PretrainedModelError(f"weight_map in {index.name} must name files beside it")
    return [_require_file(find, name) for name in names]
