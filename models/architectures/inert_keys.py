"""Config keys that are known to leave a decoder's maths alone. A family's own fields come before this list."""

_BOOKKEEPING = """
    _attn_implementation _attn_implementation_autoset _commit_hash _flash_attn_2_enabled _from_model_config
    _name_or_path _sliding_window_pattern architectures attn_implementation auto_map dtype finetuning_task id2label
    is_llama_config label2id model_name model_type name_or_path problem_type task_specific_params tokenizer_class
    torch_dtype transformers.js_config transformers_version unsloth_fixed unsloth_version
"""
_TRAINING = """
    attention_dropout embd_pdrop gradient_checkpointing initializer_range output_router_logits pretraining_tp
    resid_pdrop router_aux_loss_coef
"""
_EXECUTION = """
    add_cross_attention chunk_size_feed_forward is_decoder is_encoder_decoder max_window_layers
    output_attentions output_hidden_states return_dict tf_legacy_loss tie_encoder_decoder torchscript use_bfloat16
    use_cache
"""
_GENERATION = """
    bad_words_ids begin_suppress_tokens bos_token_id cache_implementation decoder_start_token_id diversity_penalty
    do_sample early_stopping encoder_no_repeat_ngram_size eos_token_id forced_bos_token_id forced_eos_token_id
    generation_config length_penalty max_length max_new_tokens min_length no_repeat_ngram_size num_beam_groups
    num_beams num_return_sequences output_scores pad_token_id prefix remove_invalid_values repetition_penalty
    return_dict_in_generate sep_token_id suppress_tokens temperature top_k top_p typical_p unk_token_id
"""
_BUNDLED_DRAFT_MODEL = """
    confidence_head_with_markov dflash_config dspark_block_size dspark_config dspark_markov_head_type
    dspark_markov_rank dspark_noise_token_id dspark_target_layer_ids enable_confidence_head markov_head_type
    markov_rank mask_token_id num_draft_layers num_target_layers target_layer_ids
"""

INERT_KEYS = frozenset(" ".join((_BOOKKEEPING, _TRAINING, _EXECUTION, _GENERATION, _BUNDLED_DRAFT_MODEL)).split())

STORAGE_KEYS = frozenset({"quantization", "quantization_config", "compression_config"})
"""The keys that say how the weights are stored, which the readers check."""

_SHARED = """
    attention_chunk_size decoder fusion_config generator is_causal kv_sharing_modes layer_types mlp_layer_types
    mtp_layer_types num_heads num_kv_shared_layers number_of_conv_states original_max_position_embeddings
    partial_rotary_factor per_layer_config rope_scaling rope_theta sliding_window text_config transformers_weights
    vision_aspect_ratio vision_feature_layer vision_feature_select_strategy
"""

SHARED_KEYS = frozenset(_SHARED.split())
"""The keys that transformers' loader, masks, caches and rotary code read in any config, whatever its class."""
