"""These patch how vLLM reads a model's files, and what it makes of the model's inputs and results."""

MODULES = (
    "attention_temperature",
    "drafter_length",
    "fp8_at_load",
    "head_bias",
    "host_rotary",
    "image_crops",
    "left_out_towers",
    "no_mtp_layers",
    "other_stages",
    "real_rotary",
    "saved_embedders",
    "state_blocks",
    "ungated_experts",
    "whole_tokens",
)
