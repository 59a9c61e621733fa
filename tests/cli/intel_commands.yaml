# Launch commands that were written for Intel's plugin: from its docs, CI and benchmarks, llm-d's Gaudi guide, and the
# recipes of thediymaker/gaudi-cookbook. Offline calls are written as flags. Paths, addresses and the variables of a
# script's own are left out.
#
# `model` is a config in benchmarks/real_models.py. With `tower`, that tiny model gives the tower and the processor, and
# all of the model if none is named. `inc` is the file that QUANT_CONFIG names. `stops` is what a plan must then say.

- source: thediymaker/gaudi-cookbook recipes/MiniMaxAI/MiniMax-M2.7/recipe.yaml
  model: MiniMax-M2
  card: gaudi2
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 PT_HPU_WEIGHT_SHARING=0
    VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=True
    VLLM_GRAPH_DECODE_STRATEGY=max_bs VLLM_GRAPH_PROMPT_RATIO=0.30 VLLM_GRAPH_PROMPT_STRATEGY=max_bs
    VLLM_GRAPH_RESERVED_MEM=0.2 VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true
  flags: >-
    --dtype auto --trust-remote-code --tensor-parallel-size 4 --max-model-len 131072 --max-num-seqs 4
    --gpu-memory-utilization 0.94 --block-size 128 --max-num-batched-tokens 1024 --enable-chunked-prefill
    --enable-prefix-caching --enable-prompt-tokens-details --enable-auto-tool-choice --tool-call-parser minimax_m2
    --reasoning-parser minimax_m2

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3-235B-A22B-Instruct-2507-FP8/recipe.yaml
  model: Qwen3-235B-A22B-FP8
  card: gaudi2
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 RUNTIME_SCALE_PATCHING=1 VLLM_DECODE_BLOCK_BUCKET_MAX=8192
    VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024 VLLM_DECODE_BS_BUCKET_MAX=8
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800
    VLLM_EXPONENTIAL_BUCKETING=True VLLM_GRAPH_DECODE_STRATEGY=max_bs VLLM_GRAPH_PROMPT_RATIO=0.15
    VLLM_GRAPH_PROMPT_STRATEGY=max_bs VLLM_GRAPH_RESERVED_MEM=0.2 VLLM_HPU_FORCE_CHANNEL_FP8=1 VLLM_HPU_MOE_GATHER=1
    VLLM_HPU_MOE_GATHER_RATIO=0.25 VLLM_HPU_MOE_GATHER_VERIFY=0 VLLM_PROMPT_BS_BUCKET_MAX=4
    VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1 VLLM_PROMPT_SEQ_BUCKET_MAX=131072
    VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=2048 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 4 --max-model-len 131072 --max-num-seqs 8 --gpu-memory-utilization 0.45 --block-size 128
    --max-num-batched-tokens 16384 --max-cudagraph-capture-size 2048 --enable-prompt-tokens-details
    --enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code
  stops: in Intel's plugin of what the weights leave

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3-30B-A3B-Instruct-2507/recipe.yaml
  model: Qwen3-30B-A3B
  card: gaudi2
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 VLLM_DECODE_BLOCK_BUCKET_MAX=32768
    VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024 VLLM_DECODE_BS_BUCKET_MAX=8
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1 VLLM_ENGINE_ITERATION_TIMEOUT_S=3600
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=True VLLM_GRAPH_DECODE_STRATEGY=max_bs
    VLLM_GRAPH_PROMPT_RATIO=0.5 VLLM_GRAPH_PROMPT_STRATEGY=max_bs VLLM_GRAPH_RESERVED_MEM=0.4
    VLLM_PROMPT_BS_BUCKET_MAX=8 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
    VLLM_PROMPT_SEQ_BUCKET_MAX=131072 VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=4096
    VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 1 --max-model-len 131072 --max-num-seqs 8 --gpu-memory-utilization 0.9 --block-size 128
    --max-num-batched-tokens 2048 --enable-chunked-prefill --async-scheduling --enable-prompt-tokens-details
    --enable-auto-tool-choice --tool-call-parser hermes --trust-remote-code

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3-Coder-Next-FP8/recipe.yaml
  model: Qwen3-Coder-Next-FP8
  card: gaudi2
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 VLLM_COMPACT_GDN=1 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800
    VLLM_HPU_MOE_GATHER=1 VLLM_SKIP_WARMUP=true VLLM_USE_NAIVE_MAMBA_CACHE_SHARING=1
  flags: >-
    --tensor-parallel-size 2 --max-model-len 262144 --max-num-seqs 8 --gpu-memory-utilization 0.85 --block-size 128
    --max-num-batched-tokens 4096 --enable-chunked-prefill --enable-prefix-caching --enable-prompt-tokens-details
    --enable-auto-tool-choice --tool-call-parser qwen3_coder

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3-Embedding-8B/recipe.yaml
  model: Qwen3-8B
  card: gaudi2
  variables: >-
    PT_HPU_LAZY_MODE=1 VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800
    VLLM_EXPONENTIAL_BUCKETING=True VLLM_PROMPT_BS_BUCKET_MAX=64 VLLM_PROMPT_BS_BUCKET_MIN=1
    VLLM_PROMPT_BS_BUCKET_STEP=1 VLLM_PROMPT_SEQ_BUCKET_MAX=32768 VLLM_PROMPT_SEQ_BUCKET_MIN=128
    VLLM_PROMPT_SEQ_BUCKET_STEP=1024 VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true
  flags: >-
    --runner pooling --convert embed --tensor-parallel-size 1 --max-model-len 32768 --max-num-seqs 64
    --gpu-memory-utilization 0.80 --max-num-batched-tokens 32768 --no-enable-prefix-caching
    --no-enable-chunked-prefill --hf-overrides '{"is_matryoshka": true}'

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3-VL-32B-Instruct-FP8/recipe.yaml
  tower: qwen3_vl
  card: gaudi2
  variables: >-
    PT_HPUGRAPH_DISABLE_TENSOR_CACHE=false PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1
    VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_GRAPH_PROMPT_RATIO=0.5
    VLLM_GRAPH_RESERVED_MEM=0.4 VLLM_HPU_MM_ENCODER_MAX_PATCHES=65536 VLLM_MULTIMODAL_BUCKETS=None
    VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 2 --max-model-len 131072 --max-num-seqs 8 --gpu-memory-utilization 0.55
    --max-num-batched-tokens 1024 --max-cudagraph-capture-size 128 --enable-chunked-prefill --no-enable-prefix-caching
    --enable-auto-tool-choice --tool-call-parser hermes --limit-mm-per-prompt '{"image":16,"video":2}'

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3.5-122B-A10B-FP8/recipe.yaml
  model: Qwen3.5-122B-A10B-FP8
  card: gaudi2
  variables: >-
    PT_HPUGRAPH_DISABLE_TENSOR_CACHE=false PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 VLLM_COMPACT_GDN=1
    VLLM_DECODE_BLOCK_BUCKET_MAX=16384 VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024
    VLLM_DECODE_BS_BUCKET_MAX=16 VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1
    VLLM_ENGINE_ITERATION_TIMEOUT_S=7200 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=True
    VLLM_GRAPH_RESERVED_MEM=0.3 VLLM_HPU_MOE_GATHER=1 VLLM_HPU_MOE_GATHER_RATIO=1.0 VLLM_HPU_MOE_GATHER_VERIFY=0
    VLLM_PROMPT_BS_BUCKET_MAX=16 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
    VLLM_PROMPT_SEQ_BUCKET_MAX=262144 VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=4096
    VLLM_RPC_TIMEOUT=7200000 VLLM_SKIP_WARMUP=true VLLM_USE_NAIVE_MAMBA_CACHE_SHARING=1
  flags: >-
    --tensor-parallel-size 4 --max-model-len 262144 --max-num-seqs 16 --gpu-memory-utilization 0.75 --block-size 128
    --max-num-batched-tokens 4096 --enable-expert-parallel --enable-chunked-prefill --enable-prefix-caching
    --enable-prompt-tokens-details --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder
    --language-model-only

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3.6-27B-FP8/recipe.yaml
  model: Qwen3.8-27B-FP8
  tower: qwen3_5
  card: gaudi2
  variables: >-
    PT_HPUGRAPH_DISABLE_TENSOR_CACHE=false PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 VLLM_COMPACT_GDN=1
    VLLM_DECODE_BLOCK_BUCKET_MAX=16384 VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024
    VLLM_DECODE_BS_BUCKET_MAX=32 VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1
    VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=True
    VLLM_GRAPH_RESERVED_MEM=0.3 VLLM_PROMPT_BS_BUCKET_MAX=8 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
    VLLM_PROMPT_SEQ_BUCKET_MAX=262144 VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=4096
    VLLM_QWEN3_STRICT_THINK_END=1 VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true VLLM_USE_NAIVE_MAMBA_CACHE_SHARING=1
  flags: >-
    --tensor-parallel-size 1 --max-model-len 262144 --max-num-seqs 32 --gpu-memory-utilization 0.85 --block-size 128
    --max-num-batched-tokens 1792 --enable-chunked-prefill --no-enable-prefix-caching --structured-outputs-config
    '{"disable_any_whitespace": true}' --enable-prompt-tokens-details --reasoning-parser qwen3
    --enable-auto-tool-choice --tool-call-parser qwen3_coder --limit-mm-per-prompt '{"image":16,"video":0}'
  stops: only supported for xgrammar and guidance

- source: thediymaker/gaudi-cookbook recipes/Qwen/Qwen3.8-27B/recipe.yaml
  model: Qwen3.8-27B
  tower: qwen3_5
  card: gaudi2
  variables: >-
    PT_HPUGRAPH_DISABLE_TENSOR_CACHE=false PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 VLLM_COMPACT_GDN=1
    VLLM_DECODE_BLOCK_BUCKET_MAX=16384 VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024
    VLLM_DECODE_BS_BUCKET_MAX=4 VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1
    VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=True
    VLLM_GRAPH_RESERVED_MEM=0.3 VLLM_PROMPT_BS_BUCKET_MAX=4 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
    VLLM_PROMPT_SEQ_BUCKET_MAX=262144 VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=4096
    VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true VLLM_USE_NAIVE_MAMBA_CACHE_SHARING=1
  flags: >-
    --tensor-parallel-size 1 --max-model-len 262144 --max-num-seqs 4 --gpu-memory-utilization 0.60 --block-size 128
    --max-num-batched-tokens 1024 --enable-chunked-prefill --enable-prefix-caching --enable-prompt-tokens-details
    --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser qwen3_coder --default-chat-template-kwargs
    '{"reasoning_effort": "medium"}' --limit-mm-per-prompt '{"image":16,"video":0}'
  stops: in Intel's plugin of what the weights leave

- source: thediymaker/gaudi-cookbook recipes/google/gemma-4-E2B-it/recipe.yaml
  tower: gemma4_e4b
  card: gaudi2
  variables: >-
    PT_HPU_LAZY_MODE=1 VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_RPC_TIMEOUT=3600000
  flags: >-
    --max-model-len 131072 --max-num-seqs 64 --gpu-memory-utilization 0.9 --max-num-batched-tokens 8192
    --no-enable-prefix-caching --kv-sharing-fast-prefill --enable-auto-tool-choice --tool-call-parser gemma4
    --limit-mm-per-prompt '{"image":0,"audio":0,"video":0}'

- source: thediymaker/gaudi-cookbook recipes/mistralai/Devstral-2-123B-Instruct-2512/recipe.yaml
  model: Devstral-2-123B
  card: gaudi2
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 VLLM_DECODE_BLOCK_BUCKET_MAX=4096
    VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=1024 VLLM_DECODE_BS_BUCKET_MAX=4
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=1 VLLM_ENGINE_ITERATION_TIMEOUT_S=3600
    VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800 VLLM_EXPONENTIAL_BUCKETING=False VLLM_GRAPH_DECODE_STRATEGY=max_bs
    VLLM_GRAPH_PROMPT_RATIO=0.30 VLLM_GRAPH_PROMPT_STRATEGY=max_bs VLLM_GRAPH_RESERVED_MEM=0.40
    VLLM_PROMPT_BS_BUCKET_MAX=4 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=1
    VLLM_PROMPT_CTX_BUCKET_MAX=992 VLLM_PROMPT_CTX_BUCKET_MIN=0 VLLM_PROMPT_CTX_BUCKET_STEP=32
    VLLM_PROMPT_SEQ_BUCKET_MAX=4096 VLLM_PROMPT_SEQ_BUCKET_MIN=128 VLLM_PROMPT_SEQ_BUCKET_STEP=2048
    VLLM_RPC_TIMEOUT=3600000 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 4 --max-model-len 131072 --max-num-seqs 4 --gpu-memory-utilization 0.92 --block-size 128
    --max-num-batched-tokens 4096 --enable-chunked-prefill --enable-prefix-caching --enable-prompt-tokens-details
    --enable-auto-tool-choice --tool-call-parser mistral --trust-remote-code

- source: thediymaker/gaudi-cookbook recipes/openai/gpt-oss-120b/recipe.yaml
  model: GPT-OSS-120B
  card: gaudi2
  variables: >-
    HPU_FUSED_MOE=1 HPU_MXFP4_NATIVE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1
    PT_HPU_QKV_SLICE_SEQ_LEN_THLD=128 VLLM_DECODE_BS_BUCKET_MAX=16 VLLM_DECODE_BS_BUCKET_MIN=1
    VLLM_DECODE_BS_BUCKET_STEP=1 VLLM_ENGINE_ITERATION_TIMEOUT_S=7200 VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=1800
    VLLM_EXPONENTIAL_BUCKETING=True VLLM_PROMPT_BS_BUCKET_MAX=16 VLLM_PROMPT_BS_BUCKET_MIN=1
    VLLM_PROMPT_BS_BUCKET_STEP=1 VLLM_RPC_TIMEOUT=7200000 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 4 --max-model-len 131072 --max-num-seqs 16 --gpu-memory-utilization 0.9 --block-size 128
    --max-num-batched-tokens 2048 --enable-expert-parallel --enable-chunked-prefill --enable-prompt-tokens-details
    --enable-auto-tool-choice --tool-call-parser openai --reasoning-parser openai_gptoss --trust-remote-code

- source: vllm-project/vllm-gaudi docs/configuration/quantization/inc.md
  model: Llama-3.1-405B
  card: gaudi3
  flags: >-
    --dtype bfloat16 --max-model-len 2048 --block-size 128 --max-num-seqs 32 --quantization inc --kv-cache-dtype
    fp8_inc --tensor-parallel-size 8
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "maxabs_hw", "allowlist": {"types": [], "names": []},
    "blocklist": {"types": [], "names": []}}

- source: vllm-project/vllm-gaudi docs/configuration/multi_node.md
  model: Llama-3.1-405B
  card: gaudi3
  flags: >-
    --dtype bfloat16 --max-model-len 2048 --block-size 128 --max-num-seqs 32 --tensor-parallel-size 16
    --distributed-executor-backend ray

- source: vllm-project/vllm-gaudi docs/configuration/warm-up/managing_warm-up.md
  model: Llama-3.1-8B
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_MAX_COMPOUND_OP_SIZE=30 PT_HPU_WEIGHT_SHARING=0
    VLLM_DECODE_BLOCK_BUCKET_MAX=1024 VLLM_DECODE_BS_BUCKET_MAX=128 VLLM_DECODE_BS_BUCKET_MIN=128
    VLLM_DECODE_BS_BUCKET_STEP=128 VLLM_PROMPT_BS_BUCKET_MAX=256 VLLM_PROMPT_QUERY_BUCKET_MAX=1024
  flags: >-
    -tp 1 --weights-load-device cpu --max-model-len 8192

- source: vllm-project/vllm-gaudi calibration/step-2-measure-scales.py
  model: DeepSeek-R1
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_WEIGHT_SHARING=0 VLLM_HPU_FORCE_CHANNEL_FP8=0 VLLM_SKIP_WARMUP=true
  flags: >-
    --dtype bfloat16 --max-num-seqs 1 --tensor-parallel-size 8 --max-model-len 2048 --trust-remote-code
    --distributed-executor-backend mp --enable-expert-parallel --gpu-memory-utilization 0.9
  inc: >-
    {"method": "HOOKS", "mode": "MEASURE", "observer": "maxabs", "allowlist": {"types": [], "names": []}, "blocklist":
    {"types": [], "names": ["lm_head", "mlp\\.gate\\b"]}, "quantize_weight": false, "calibration_sample_interval": 1}
  stops: none is needed

- source: vllm-project/vllm-gaudi calibration/step-4-quantize-scales.py
  model: DeepSeek-R1
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_WEIGHT_SHARING=0 VLLM_HPU_FORCE_CHANNEL_FP8=0 VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 8 --dtype bfloat16 --kv-cache-dtype fp8_inc --max-model-len 128 --trust-remote-code
    --distributed-executor-backend mp --enable-expert-parallel --gpu-memory-utilization 0.9
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "maxabs_hw", "scale_format": "scalar", "allowlist":
    {"types": [], "names": []}, "blocklist": {"types": [], "names": ["lm_head", "mlp\\.gate\\b"]}}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: DeepSeek-V2-Lite
  card: gaudi3
  variables: >-
    VLLM_SKIP_WARMUP=true
  flags: >-
    --trust-remote-code --quantization inc --kv_cache_dtype fp8_inc
  inc: >-
    {"method": "HOOKS", "mode": "QUANTIZE", "observer": "maxabs", "scale_method": "unit_scale"}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: DeepSeek-V2-Lite
  card: gaudi3
  variables: >-
    RUNTIME_SCALE_PATCHING=0 VLLM_SKIP_WARMUP=true
  flags: >-
    --trust-remote-code --quantization inc --tensor-parallel-size 2
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "ACT_MAXABS_PCS_POW2_WEIGHT_MAXABS_PTS_POW2_HW",
    "dynamic_quantization": "True", "scale_format": "CONST", "allowlist": {"types": [], "names": ["q_a_proj",
    "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "qkv_proj", "mlp"]}, "blocklist": {"types": [], "names": ["lm_head"]}}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Qwen3-8B-FP8
  card: gaudi3
  variables: >-
    RUNTIME_SCALE_PATCHING=0 VLLM_CONTIGUOUS_PA=False VLLM_HPU_FORCE_CHANNEL_FP8=false VLLM_SKIP_WARMUP=true
  flags: >-
    --trust-remote-code
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "ACT_MAXABS_PCS_POW2_WEIGHT_MAXABS_PTS_POW2_HW",
    "dynamic_quantization": "True", "scale_format": "CONST", "allowlist": {"types": [], "names": ["q_a_proj",
    "q_b_proj", "kv_a_proj_with_mqa", "o_proj", "qkv_proj", "mlp"]}, "blocklist": {"types": [], "names": ["lm_head"]}}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Granite-3.3-2B
  card: gaudi3
  variables: >-
    VLLM_CONTIGUOUS_PA=False VLLM_SKIP_WARMUP=True
  flags: >-
    --trust-remote-code --quantization inc --kv_cache_dtype fp8_inc
  inc: >-
    {"mode": "QUANTIZE", "scale_method": "maxabs_hw", "blocklist": {"types": [], "names": []}}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Llama-3.3-70B-FP8
  card: gaudi3
  variables: >-
    RUNTIME_SCALE_PATCHING=0 VLLM_DYNAMIC_KV_QUANT=1 VLLM_SKIP_WARMUP=true
  flags: >-
    --max-model-len 2048
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_format": "CONST", "scale_method": "maxabs_pcs_pow2",
    "dynamic_quantization": true, "blocklist": {"types": ["Matmul", "B2BMatmul", "KVCache", "VLLMKVCache"]}}

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Llama-3.1-8B-ModelOpt
  card: gaudi3
  variables: >-
    VLLM_CONTIGUOUS_PA=False VLLM_SKIP_WARMUP=true
  flags: >-
    --trust-remote-code --kv_cache_dtype fp8_inc

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Granite-4.0-H-Small
  card: gaudi3
  variables: >-
    RUNTIME_SCALE_PATCHING=1 VLLM_SKIP_WARMUP=true
  flags: >-
    --block-size 128 --dtype bfloat16 --tensor-parallel-size 1 --max-model-len 43008 --gpu-memory-utilization 0.5
    --max-num-seqs 32 --max-num-batched-tokens 8192 --override-generation-config '{"temperature":0}'
    --enable-chunked-prefill --no-enable-prefix-caching
  stops: in Intel's plugin of what the weights leave

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Llama-2-7B-AWQ
  card: gaudi3
  variables: >-
    VLLM_SKIP_WARMUP=true
  flags: >-
    --dtype bfloat16 --quantization awq_hpu

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Llama-2-7B-GPTQ
  card: gaudi3
  variables: >-
    VLLM_SKIP_WARMUP=true
  flags: >-
    --dtype bfloat16 --quantization gptq_hpu

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: Qwen3-30B-A3B-FP8-Static
  card: gaudi3
  variables: >-
    PT_HPU_LAZY_MODE=1 VLLM_BUCKETING_STRATEGY=pad VLLM_CONTIGUOUS_PA=False VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS=600
    VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE=4096 VLLM_HPU_FSDPA_SLICE_ENABLED=true VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD=8192
    VLLM_SKIP_WARMUP=True
  flags: >-
    --tensor-parallel-size 2 --no-async-scheduling --no-enable-prefix-caching --dtype bfloat16 --max-model-len 32768
    --max-num-seqs 8 --trust-remote-code --enable-expert-parallel --seed 42 --kv-cache-dtype fp8_inc

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  tower: gemma3
  card: gaudi3
  variables: >-
    VLLM_SKIP_WARMUP=true
  flags: >-
    --mm-processor-kwargs '{"min_pixels": 802816, "max_pixels": 1003520, "fps": 1}' --max-model-len 32768
    --max-num-seqs 5 --limit-mm-per-prompt '{"image": 1}'

- source: vllm-project/vllm-gaudi tests/full_tests/ci_e2e_discoverable_tests.sh
  model: E5-Mistral-7B
  card: gaudi3
  variables: >-
    VLLM_CONTIGUOUS_PA=False VLLM_SKIP_WARMUP=false
  flags: >-
    --runner pooling --trust-remote-code

- source: vllm-project/vllm-gaudi .jenkins/lm-eval-harness/configs/Meta-Llama-3.1-8B-Instruct-fp8.yaml
  model: Llama-3.1-8B
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true VLLM_SKIP_WARMUP=true
  flags: >-
    --tensor-parallel-size 2 --no-enable-prefix-caching --dtype bfloat16 --max-model-len 4096 --max-num-seqs 128
    --quantization inc --kv-cache-dtype fp8_inc
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "unit_scale", "allowlist": {"types": [], "names": []},
    "blocklist": {"types": [], "names": ["lm_head"]}}

- source: vllm-project/vllm-gaudi .jenkins/benchmark/run-benchmark.sh
  model: Llama-3.1-8B
  card: gaudi3
  flags: >-
    --device hpu --seed 2024 --dtype bfloat16 --max-model-len 4096 --max-num-batched-tokens 8192 --max-num-seqs 128
    --use-padding-aware-scheduling --quantization=inc --kv-cache-dtype=fp8_inc --weights-load_device=cpu
  inc: >-
    {"mode": "QUANTIZE", "scale_method": "unit_scale"}

- source: vllm-project/vllm-gaudi .cd/templates/template_vllm_server.sh
  model: Llama-3.1-8B
  card: gaudi3
  variables: >-
    PT_ENABLE_INT64_SUPPORT=0 PT_HPU_ENABLE_EAGER_CACHE=true PT_HPU_ENABLE_LAZY_COLLECTIVES=False PT_HPU_LAZY_MODE=0
    VLLM_CONTIGUOUS_PA=True VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=256
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=32 VLLM_DEFRAG=True VLLM_EXPONENTIAL_BUCKETING=False
    VLLM_GRAPH_RESERVED_MEM=0.04 VLLM_PROMPT_BS_BUCKET_MAX=1 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=32
    VLLM_PROMPT_CTX_BUCKET_STEP=4 VLLM_PROMPT_QUERY_BUCKET_MIN=128 VLLM_PROMPT_QUERY_BUCKET_STEP=256
    VLLM_SKIP_WARMUP=False VLLM_WEIGHT_LOAD_FORCE_SYNC=0
  flags: >-
    --block-size 128 --dtype bfloat16 --tensor-parallel-size 1 --max-model-len 4352 --gpu-memory-utilization 0.91
    --max-num-seqs 160 --generation-config vllm --max-num-batched-tokens 2048 --no-enable-prefix-caching
    --async_scheduling

- source: vllm-project/vllm-gaudi .cd/templates/template_vllm_server.sh
  model: Mixtral-8x7B
  card: gaudi2
  variables: >-
    PT_ENABLE_INT64_SUPPORT=0 PT_HPU_ENABLE_EAGER_CACHE=true PT_HPU_ENABLE_LAZY_COLLECTIVES=True PT_HPU_LAZY_MODE=0
    VLLM_CONTIGUOUS_PA=True VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=256
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=32 VLLM_DEFRAG=True VLLM_EXPONENTIAL_BUCKETING=False
    VLLM_GRAPH_RESERVED_MEM=0.08 VLLM_PROMPT_BS_BUCKET_MAX=1 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=32
    VLLM_PROMPT_CTX_BUCKET_STEP=4 VLLM_PROMPT_QUERY_BUCKET_MIN=128 VLLM_PROMPT_QUERY_BUCKET_STEP=256
    VLLM_SKIP_WARMUP=False VLLM_WEIGHT_LOAD_FORCE_SYNC=0
  flags: >-
    --block-size 128 --dtype bfloat16 --tensor-parallel-size 2 --max-model-len 4352 --gpu-memory-utilization 0.9
    --max-num-seqs 128 --generation-config vllm --max-num-batched-tokens 2048 --no-enable-prefix-caching
    --async_scheduling

- source: vllm-project/vllm-gaudi .cd/templates/template_vllm_server.sh
  tower: qwen2_5_vl
  card: gaudi3
  variables: >-
    PT_ENABLE_INT64_SUPPORT=0 PT_HPU_ENABLE_EAGER_CACHE=true PT_HPU_ENABLE_LAZY_COLLECTIVES=False PT_HPU_LAZY_MODE=0
    VLLM_CONTIGUOUS_PA=True VLLM_DECODE_BLOCK_BUCKET_MIN=128 VLLM_DECODE_BLOCK_BUCKET_STEP=256
    VLLM_DECODE_BS_BUCKET_MIN=1 VLLM_DECODE_BS_BUCKET_STEP=32 VLLM_DEFRAG=True VLLM_EXPONENTIAL_BUCKETING=False
    VLLM_GRAPH_RESERVED_MEM=0.1 VLLM_PROMPT_BS_BUCKET_MAX=1 VLLM_PROMPT_BS_BUCKET_MIN=1 VLLM_PROMPT_BS_BUCKET_STEP=32
    VLLM_PROMPT_CTX_BUCKET_STEP=4 VLLM_PROMPT_QUERY_BUCKET_MIN=128 VLLM_PROMPT_QUERY_BUCKET_STEP=256
    VLLM_SKIP_WARMUP=False VLLM_WEIGHT_LOAD_FORCE_SYNC=0
  flags: >-
    --block-size 128 --dtype bfloat16 --tensor-parallel-size 1 --max-model-len 8448 --gpu-memory-utilization 0.96
    --max-num-seqs 192 --generation-config vllm --max-num-batched-tokens 2048 --no-enable-prefix-caching
    --async_scheduling

- source: vllm-project/vllm-gaudi examples/nixl/run_hpu_disagg_accuracy_test.sh
  model: Llama-3.1-8B
  card: gaudi3
  variables: >-
    VLLM_NIXL_SIDE_CHANNEL_PORT=6559 VLLM_SKIP_WARMUP=true
  flags: >-
    --enforce-eager --gpu-memory-utilization 0.3 --served-model-name meta-llama/Llama-3.1-8B --tensor-parallel-size 1
    --kv-transfer-config '{"kv_connector":"NixlConnector","kv_role":"kv_both","kv_buffer_device":"cpu"}'

- source: llm-d/llm-d guides/pd-disaggregation/ms-pd/values_hpu.yaml
  model: Qwen3-8B
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 VLLM_NIXL_SIDE_CHANNEL_PORT=5600 VLLM_SKIP_WARMUP=true
    VLLM_USE_V1=1
  flags: >-
    --tensor-parallel-size 4 --enforce-eager --gpu-memory-utilization 0.9 --kv-transfer-config
    '{"kv_connector":"NixlConnector","kv_role":"kv_both","kv_buffer_device":"cpu"}'

- source: llm-d/llm-d guides/pd-disaggregation/ms-pd/values_hpu.yaml
  model: Qwen3-8B
  card: gaudi3
  variables: >-
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=1 VLLM_NIXL_SIDE_CHANNEL_PORT=5600 VLLM_SKIP_WARMUP=true
    VLLM_USE_V1=1
  flags: >-
    --tensor-parallel-size 1 --enforce-eager --gpu-memory-utilization 0.9 --kv-transfer-config
    '{"kv_connector":"NixlConnector","kv_role":"kv_both","kv_buffer_device":"cpu"}'

- source: vllm-project/vllm-gaudi gaudi3Benchmarks/1.24.1/v0.26.0/models/meta-llama_llama-3.3-70b-instruct
  model: Llama-3.3-70B
  card: gaudi3
  variables: >-
    ENABLE_FUSION_BEFORE_NORM=true FUSER_ENABLE_LOW_UTILIZATION=true PT_HPUGRAPH_DISABLE_TENSOR_CACHE=1
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 PT_HPU_WEIGHT_SHARING=0 VLLM_ALLOW_LONG_MAX_MODEL_LEN=1
    VLLM_BUCKETING_STRATEGY=exp VLLM_CONTIGUOUS_PA=true VLLM_DEFRAG=true VLLM_ENGINE_ITERATION_TIMEOUT_S=3600
    VLLM_EXPONENTIAL_BUCKETING=true VLLM_FUSED_BLOCK_SOFTMAX=true VLLM_PROMPT_USE_FUSEDSDPA=1 VLLM_RPC_TIMEOUT=100000
    VLLM_USE_V1=1 VLLM_WEIGHT_LOAD_FORCE_SYNC=1
  flags: >-
    --max-num-seqs=192 --dtype=bfloat16 --gpu-memory-util 0.90 --tensor-parallel-size=2 --max-model-len=131072
    --block-size=128 --async-scheduling --disable-log-stats --quantization inc --kv-cache-dtype fp8_inc
    --no-enable-prefix-caching --enable-auto-tool-choice --tool-call-parser llama3_json --trust-remote-code
  inc: >-
    {"mode": "QUANTIZE", "observer": "maxabs", "scale_method": "maxabs_hw", "allowlist": {"types": [], "names": []},
    "blocklist": {"types": [], "names": []}}

- source: vllm-project/vllm-gaudi gaudi3Benchmarks/1.24.1/v0.26.0/models/openai_gpt-oss-120b
  model: GPT-OSS-120B
  card: gaudi3
  variables: >-
    ENABLE_FUSION_BEFORE_NORM=true FUSER_ENABLE_LOW_UTILIZATION=true PT_HPUGRAPH_DISABLE_TENSOR_CACHE=1
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 PT_HPU_WEIGHT_SHARING=0 RUNTIME_SCALE_PATCHING=1
    VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 VLLM_BUCKETING_STRATEGY=exp VLLM_CONTIGUOUS_PA=true
    VLLM_DECODE_BLOCK_BUCKET_MAX=2048 VLLM_DECODE_BLOCK_BUCKET_MIN=512 VLLM_DECODE_BLOCK_BUCKET_STEP=128
    VLLM_DECODE_BS_BUCKET_MAX=128 VLLM_DECODE_BS_BUCKET_MIN=128 VLLM_DECODE_CTX_BUCKET_STEP=128 VLLM_DEFRAG=true
    VLLM_ENGINE_ITERATION_TIMEOUT_S=3600 VLLM_EXPONENTIAL_BUCKETING=false VLLM_FUSED_BLOCK_SOFTMAX=true
    VLLM_GRAPH_RESERVED_MEM=0.3 VLLM_PROMPT_BS_BUCKET_MAX=1 VLLM_PROMPT_CTX_BUCKET_STEP=128
    VLLM_PROMPT_QUERY_BUCKET_MAX=2048 VLLM_PROMPT_QUERY_BUCKET_MIN=1024 VLLM_PROMPT_QUERY_BUCKET_STEP=128
    VLLM_PROMPT_USE_FUSEDSDPA=1 VLLM_RPC_TIMEOUT=100000 VLLM_USE_V1=1
  flags: >-
    --max-num-seqs=128 --dtype=bfloat16 --gpu-memory-util 0.95 --tensor-parallel-size=8 --max-model-len=131072
    --block-size=128 --async-scheduling --disable-log-stats --no-enable-prefix-caching --enable-auto-tool-choice
    --tool-call-parser openai --tool-call-parser openai --disable-log-stats --trust-remote-code

- source: vllm-project/vllm-gaudi gaudi3Benchmarks/1.23.0/granite-3.3-8b-instruct/serverconfig_batch.sh
  model: Granite-3.3-8B
  card: gaudi3
  variables: >-
    ENABLE_FUSION_BEFORE_NORM=true FUSER_ENABLE_LOW_UTILIZATION=true PT_HPUGRAPH_DISABLE_TENSOR_CACHE=1
    PT_HPU_ENABLE_LAZY_COLLECTIVES=true PT_HPU_LAZY_MODE=0 PT_HPU_WEIGHT_SHARING=0 VLLM_ALLOW_LONG_MAX_MODEL_LEN=1
    VLLM_CONFIG_HIDDEN_LAYERS=40 VLLM_CONTIGUOUS_PA=true VLLM_DEFRAG=true VLLM_ENGINE_ITERATION_TIMEOUT_S=3600
    VLLM_EXPONENTIAL_BUCKETING=true VLLM_FUSED_BLOCK_SOFTMAX=true VLLM_PROMPT_USE_FUSEDSDPA=1 VLLM_RPC_TIMEOUT=100000
    VLLM_USE_V1=1 VLLM_WEIGHT_LOAD_FORCE_SYNC=1
  flags: >-
    --max-num-seqs=128 --dtype=bfloat16 --gpu-memory-util 0.95 --tensor-parallel-size=1 --max-model-len=131072
    --block-size=128 --disable-log-requests --async_scheduling --disable-log-stats --no-enable-prefix-caching
    --max-num-batched-tokens 9216 --trust-remote-code
