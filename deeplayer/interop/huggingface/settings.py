"""The keys of `config.json` that are known. Any other might change a model's result."""

from __future__ import annotations

import re
from collections.abc import Collection

from deeplayer.interop.huggingface.config import Config
from deeplayer.interop.huggingface.errors import PretrainedModelError

# The keys that a family's builder reads.
_READ = {
    "bert": """attention_probs_dropout_prob directionality hidden_dropout_prob hidden_act
        intermediate_size is_decoder layer_norm_eps position_embedding_type type_vocab_size""",
    "gpt2": """activation_function attn_pdrop embd_pdrop layer_norm_epsilon n_embd n_head n_inner
        n_layer n_positions resid_pdrop scale_attn_by_inverse_layer_idx scale_attn_weights""",
    "llama": """attention_bias attention_dropout head_dim hidden_act intermediate_size mlp_bias
        num_key_value_heads partial_rotary_factor rms_norm_eps rope_parameters rope_scaling
        rope_theta""",
}
_READ_BY_ALL = """architectures hidden_size max_position_embeddings model_type num_attention_heads
    num_hidden_layers tie_word_embeddings vocab_size"""

# Patterns for the keys that have no effect on float32 hidden states and logits.
_WITHOUT_EFFECT = r"""
    _.* .*_version is_llama_config name_or_path finetuning_task language task_specific_params
    tokenizer_class transformers\.js_config unsloth_.* .*_token_ids? prefix

    id2label label2id num_labels problem_type classifier_dropout pooler_.* summary_.*
    predict_special_tokens n_special sbert_.* sentence_transformers

    attn_implementation chunk_size_feed_forward dtype gradient_checkpointing initializer_range n_ctx
    output_.* pretraining_tp reorder_and_upcast_attn return_dict.* tf_legacy_loss torch_dtype
    torchscript use_bfloat16 use_cache xla_device

    .*_cutoff .*_penalty .*assistant_.* .*no_repeat_ngram_size .*suppress_tokens bad_words_ids
    do_sample early_stopping m(ax|in)_length max_(new_tokens|sequence_length) num_beam.*
    num_return_sequences remove_invalid_values target_lookbehind temperature top_[kp] typical_p
"""  # By paragraph: metadata and tokens, a task's head, execution, and decoding.

# These have an effect unless they are false or empty.
_UNSUPPORTED = """add_cross_attention auto_map is_encoder_decoder pruned_heads quantization_config
    rope_interleaved sliding_window tie_encoder_decoder"""


def require_known_settings(config: Config, family: str, ignored: Collection[str]) -> None:
    """A key whose value is null counts as absent."""
    config.require_unset(*_UNSUPPORTED.split())
    known = re.compile(
        "|".join(" ".join([_READ[family], _READ_BY_ALL, _WITHOUT_EFFECT, _UNSUPPORTED]).split())
    )
    unknown = {
        name: value
        for name, value in config.settings.items()
        if value is not None and name not in ignored and not known.fullmatch(name)
    }
    if unknown:
        listed = ", ".join(f"{name}={value!r}" for name, value in unknown.items())
        raise PretrainedModelError(
            f"config.json has settings that are unknown for {family}: {listed}. If they do not "
            f"change the model's result, pass ignore_settings={list(unknown)}"
        )
