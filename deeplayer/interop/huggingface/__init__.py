"""Pretrained BERT, GPT-2 and Llama models as ordinary pipelines."""

from deeplayer.interop.huggingface.errors import PretrainedModelError
from deeplayer.interop.huggingface.loading import load

__all__ = ["PretrainedModelError", "load"]
