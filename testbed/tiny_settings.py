"""The config values that make a transformers model tiny."""

from typing import Any

EXPERT_COUNT = 8
TOP_K = 2
VOCABULARY_SIZE = 128
HIDDEN_SIZE = 64
# Neither HIDDEN_SIZE nor half of it, so that gate, up and their concatenation are not square.
EXPERT_SIZE = 48

_KEYS_BY_SIZE = {
    VOCABULARY_SIZE: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
    HIDDEN_SIZE: """hidden_size d_model out_hidden_size text_hidden_size projection_dim
        adapter_in_dim adapter_out_dim adapter_input_size projector_hidden_size projector_input_dim
        projector_output_dim vision_output_dim vision_hidden_size audio_hidden_size output_dim
        thinker_hidden_size decoder_dim""",
    EXPERT_SIZE: """intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size
        d_ff encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp dense_intermediate_size
        shared_expert_intermediate_size moe_shared_expert_intermediate_size share_expert_dim
        shared_intermediate_size shared_experts_intermediate_size first_dense_intermediate_size
        mlp_only_intermediate_size""",
    32: """q_lora_rank kv_lora_rank o_lora_rank index_head_dim index_topk head_dim qk_nope_head_dim
        v_head_dim kv_channels d_kv moe_hidden_size router_hidden_size global_head_dim
        linear_key_head_dim linear_value_head_dim swa_head_dim linear_head_dim
        qk_rope_head_dim downsample_hidden_size mamba_head_dim ssm_state_size chunk_size""",
    4: "num_hidden_layers n_layers num_layers num_decoder_layers encoder_layers decoder_layers",
    TOP_K: """num_experts_per_tok num_experts_per_token top_k_experts moe_k moe_topk moe_top_k""",
    1: "topk_group first_k_dense_replace depth",
}
_HEAD_AND_GROUP_KEYS = """num_attention_heads num_key_value_heads num_heads n_heads index_n_heads
    encoder_attention_heads decoder_attention_heads linear_num_key_heads linear_num_value_heads
    linear_num_heads swa_num_attention_heads swa_num_key_value_heads mamba_num_heads o_groups
    n_group n_groups num_expert_group num_code_groups"""
SIZES = {
    key: size
    for size, keys in (*_KEYS_BY_SIZE.items(), (2, _HEAD_AND_GROUP_KEYS))
    for key in keys.split()
}

_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [6, 5, 5]}
_SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_GEMMA = {"enable_moe_block": True, "moe_intermediate_size": EXPERT_SIZE}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 32,
    "indexer_compress_ratio": 4,
}

# What a type needs beyond SIZES, by the `model_type` of a config or of a nested section.
OVERRIDES: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": _SPARSE,
    "diffusion_gemma_text": {"moe_intermediate_size": EXPERT_SIZE},
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"use_sliding_window": False},
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1, -1, 4, 8]},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [EXPERT_SIZE, 16],
        "rope_parameters": _MROPE | {"mrope_section": [6, 6, 4]},
    },
    "gemma4_text": _GEMMA,
    "glm4v_moe_text": {"rope_parameters": _MROPE | {"mrope_section": [2, 3, 3]}},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hy_v4_vl_text": {"rope_parameters": _MROPE},
    "inkling_vision": {"patch_size": 4},
    "kolibri1_1": {"num_hidden_layers": 5, "index_layers": [4], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_dense_layers": 1},
    "longcat_flash": {"zero_expert_num": 3, "num_layers": 2, "qk_head_dim": 64},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "mistral4": {"head_dim": 64},
    "muse_spark_audio": {"hidden_sizes": (16, 16, 16, 16)},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "qwen3_omni_moe": {"talker_config": {"spatial_merge_size": 2}},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": EXPERT_SIZE},
    "qwen4_exp_text": _INDEXER,
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 224},
    "step3p5": _SPARSE | {"sliding_window": 32},
    "zaya": {"num_experts_per_tok": 1},
}
