# Every field of vLLM's config, under the path from VllmConfig to its owner. test_config_fields.py holds vLLM to it.
#
#   served             We apply it, or vLLM's front end, engine, loader or model code does and our runner copes.
#   refused            It is in plugin/platform/refused_fields.py. Beside it is a value that is refused.
#   refused elsewhere  Other code of ours refuses it under some condition.
#   harmless           It changes no result here, for the reason given.
#
# The oldest supported vLLM lacks a field marked +, and it alone has one marked -. What a refused field holds is not listed.

"":
  served: >
    model_config cache_config parallel_config scheduler_config device_config load_config offload_config attention_config
    +aux_output_config mamba_config kernel_config lora_config speculative_config structured_outputs_config
    observability_config +logging_config quant_config compilation_config profiler_config kv_events_config
    +ec_events_config +ec_manager_config reasoning_config +watchdog_config instance_id performance_mode shutdown_timeout
    +num_hash_lookahead_tokens
  refused:
    diffusion_config: {canvas_length: 8}
    ec_transfer_config: {ec_role: ec_both}
    +engram_config: {cpu_offload: true}
    +model_share_config: {export: true}
    +watermark_config: {key: 1}
    weight_transfer_config: {backend: nccl}
  refused elsewhere: additional_config kv_transfer_config
  harmless:
    it picks defaults for vLLM's compiler, which is off: optimization_level

model_config:
  served: >
    enable_prompt_embeds
    model model_weights runner convert tokenizer tokenizer_mode trust_remote_code dtype seed hf_config hf_text_config
    hf_config_path allowed_local_media_path allowed_media_domains revision code_revision tokenizer_revision
    max_model_len spec_target_max_model_len allow_deprecated_quantization enforce_eager max_logprobs logprobs_mode
    disable_sliding_window skip_tokenizer_init served_model_name config_format hf_token hf_overrides
    model_class_overrides generation_config override_generation_config model_impl io_processor_plugin
    renderer_num_workers pooler_config multimodal_config +is_submodel_config +word_embeddings_untied_by_checkpoint
    enable_sleep_mode
  refused:
    +checkpoint_prepare_on_startup: true
    enable_cumem_allocator: true
    -enable_return_routed_experts: true
    +sleep_preserve_parameter_names: [name]
    +enable_trace_replay: true
    +masked_token_ids: [0]
    +return_sampling_mask: true
    use_fp64_gumbel: true
  refused elsewhere: quantization quantization_config logits_processors sleep_mode_backend
  harmless:
    it tunes sleep on a GPU: +sleep_mode_offload_cudagraph +enable_nccl_comm_suspend
    it tunes GPU attention: -disable_cascade_attn
    nothing reads it: -override_attention_dtype

model_config.pooler_config:
  served: >
    task pooling_type seq_pooling_type tok_pooling_type use_activation dimensions enable_chunked_processing
    max_embed_len logit_mean logit_sigma step_tag_id returned_token_ids
  harmless:
    it needs late interaction: +enable_flash_late_interaction

model_config.multimodal_config:
  served: >
    language_model_only limit_per_prompt media_io_kwargs mm_processor_kwargs mm_processor_cache_gb interleave_mm_strings
    +mm_device_do_normalize +mm_hasher_algorithm
  refused:
    mm_ipc_gpu_memory_gb: 0.5
  refused elsewhere: >
    enable_mm_embeds mm_processor_cache_type mm_encoder_only mm_encoder_attn_backend
    mm_encoder_attn_dtype skip_mm_profiling video_pruning_rate mm_tensor_ipc
  harmless:
    it needs images in shared memory: mm_shm_cache_max_object_size_mb +mm_shm_cache_buffer_name
    it needs FP8 attention in the tower: >
      mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin
      +mm_encoder_fp8_scale_save_every_wrap
    it only affects speed, and the review sets it back with a note: mm_encoder_tp_mode
    it needs --video-pruning-rate: +video_pruning_method
    it needs an encoder cache connector: +allow_missing_mm_embeddings

model_config.multimodal_config.limit_per_prompt:
  served: count width height
  harmless:
    it only sizes made-up inputs: num_frames length
    it needs embeddings as input: +allow_embeds

cache_config:
  served: >
    block_size user_specified_block_size _block_size_resolved gpu_memory_utilization kv_cache_memory_bytes
    num_gpu_blocks_override sliding_window enable_prefix_caching prefix_caching_hash_algo
    +prefix_cache_retention_interval mamba_cache_dtype kv_offloading_size
  refused:
    mamba_ssm_cache_dtype: int8
    +sliding_window_cache_dtype: fp8
    +use_replayssm: true
  refused elsewhere: >
    cache_dtype kv_cache_dtype_skip_layers -calculate_kv_scales is_attention_free mamba_block_size
    -user_specified_mamba_block_size kv_offloading_backend
  harmless:
    the engine fills it in: >
      num_gpu_blocks num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency +effective_attention_block_size
      +hash_block_size +cache_hit_alignment_tokens
    it only affects speed, and the review sets it back with a note: kv_sharing_fast_prefill
    we lay out the cache ourselves: +kv_cache_layout mamba_page_size_padded skip_page_size_padded
    it needs cached state, without which no hit ends within a block and no block is copied: >
      prefix_match_unit -mamba_cache_mode +enable_mamba_shared_prefix_checkpoint
    vLLM keeps it off on this platform, and refuses it: +enable_extensible_kv_cache +_extensible_kv_cache_resolved
    it needs a refused field: +replayssm_buffer_len
    only DeepSeek-V4.1 or Kimi-K3 reads it: +swa_bounded_replay +use_kda_recoverssm

scheduler_config:
  served: >
    runner_type max_num_batched_tokens max_num_seqs +max_num_active_seqs long_prefill_token_threshold
    +long_prefill_token_threshold_adaptive +pp_microbatch_min_tokens +max_num_queued_reqs +max_num_queued_tokens
    enable_chunked_prefill is_multimodal_model max_num_encoder_input_tokens encoder_cache_size policy
    disable_chunked_mm_input disable_hybrid_kv_cache_manager scheduler_reserve_full_isl watermark
    prefill_schedule_interval +cache_aware_admission_window +cache_aware_admission_threshold async_scheduling
    stream_interval +enable_prefill_hold +prefill_hold_ttft_weight +prefill_hold_max_wait +max_num_inflight_kv_loads
    +max_async_kv_loads_per_step
  refused:
    +async_scheduling_depth: 3
  refused elsewhere: max_num_scheduled_tokens scheduler_cls
  harmless:
    the scheduler does not read it: -max_num_partial_prefills -max_long_partial_prefills

parallel_config:
  served: >
    tensor_parallel_size enable_expert_parallel enable_ep_weight_filter is_moe_model world_size rank
    data_parallel_size_local data_parallel_rank data_parallel_rank_local data_parallel_index data_parallel_master_ip
    data_parallel_master_port _data_parallel_master_port_list data_parallel_rpc_port data_parallel_backend
    data_parallel_external_lb data_parallel_hybrid_lb +data_parallel_coordinator_startup_timeout_seconds
    _coord_store_port _api_process_count _api_process_rank distributed_executor_backend worker_cls worker_extension_cls
    ray_runtime_env ray_workers_use_nsight placement_group master_addr master_port node_rank nnodes
    numa_bind +_numa_bind_auto numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids distributed_timeout_seconds
    cpu_distributed_timeout_seconds +dp_sync_interval
  refused:
    decode_context_parallel_size: 2
    enable_dbo: true
    enable_eplb: true
    +enable_fault_tolerance: true
    +enable_hc_sp: true
    +enable_shm_tensor_arena: true
    expert_placement_strategy: round_robin
    prefill_context_parallel_size: 2
    ubatch_size: 2
  refused elsewhere: pipeline_parallel_size data_parallel_size all2all_backend enable_elastic_ep
  harmless:
    it tunes the exchange of tokens between GPUs: >
      +_all2all_backend_auto_one_sided +all2all_timeout_seconds +mori_ep_v2 disable_nccl_for_dp_synchronization
    it needs load balancing: eplb_config +elastic_ep_max_dp_size
    it needs micro-batching: dbo_decode_token_threshold dbo_prefill_token_threshold +dbo_schedule
    it needs context parallel: >
      dcp_kv_cache_interleave_size dcp_comm_backend +dcp_q_replicate cp_kv_cache_interleave_size
      +_allow_auto_resolve_cp_interleave_size
    it needs fault tolerance: +fault_tolerance_config
    it tunes the GPU runner: disable_custom_all_reduce +enable_batch_sharded_sampling
    nothing reads it: max_parallel_loading_workers -sd_worker_cls

parallel_config.eplb_config:
  harmless:
    it needs load balancing: >
      window_size step_interval num_redundant_experts +draft_num_redundant_experts log_balancedness
      log_balancedness_interval use_async policy communicator +initial_placement +rebalance +enable_migration_batching

parallel_config.fault_tolerance_config:
  harmless:
    it needs fault tolerance: +engine_recovery_timeout_sec +request_failure_policy

speculative_config:
  served: >
    num_speculative_tokens model +subfolder max_model_len revision code_revision prompt_lookup_max prompt_lookup_min
    target_model_config target_parallel_config draft_model_config draft_parallel_config draft_load_config
  refused:
    attention_backend: FLASH_ATTN
    +custom_method: mine
    -disable_padded_drafter_batch: true
    +draft_lm_head_quantization: fp8
    +draft_temperature_scale: 0.0
    +enable_adaptive_verification: true
    enforce_eager: true
    kv_cache_dtype: fp8
    moe_backend: triton
    num_speculative_tokens_per_batch_size: [[1, 8, 2]]
    parallel_drafting: true
    +prefill_context_kv_only: true
    +prefill_skip_draft_verification: true
    +speculator_options: {depth: 2}
    -use_heterogeneous_vocab: true
    use_local_argmax_reduction: true
  refused elsewhere: method quantization draft_tensor_parallel_size rejection_sample_method
  harmless:
    drafts are drawn with the target's noise, which changes no output: draft_sample_method
    it needs a refused method: >
      suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests +suffix_decoding_corpus_tokens
      suffix_decoding_max_spec_factor suffix_decoding_min_token_prob +dspark_draft_topk +xpress_topc
    it needs a refused way of rejecting: >
      synthetic_acceptance_rates synthetic_acceptance_length +fly_window_size +fly_entropy_threshold +fly_entropy_top_k
    it needs context parallel, load balancing or sparse attention: >
      +draft_decode_context_parallel_size +draft_enable_eplb +resolved_draft_num_redundant_experts
      +index_share_for_mtp_iteration
    vLLM refuses it: tensor_parallel_size

lora_config:
  served: max_lora_rank max_loras max_cpu_loras target_modules +max_expert_lora_rank
  refused:
    default_mm_loras: {image: folder}
    enable_moe_shared_loras: true
    enable_tower_connector_lora: true
    fully_sharded_loras: true
    specialize_active_lora: true
  refused elsewhere: lora_dtype
  harmless:
    it tunes a GPU kernel: +split_k_reduction
    we take such adapters anyway: +enable_embedding_modules enable_mixed_moe_lora_format
    it needs LoRA for pooling models: +max_lora_cls_labels

attention_config:
  refused:
    backend: FLASH_ATTN
    backend_per_kind: {full_attention: FLASH_ATTN}
    +hisparse_config: {eager_host_mirror: true}
    use_non_causal: true
  harmless:
    it tunes GPU attention: >
      flash_attn_version flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph use_trtllm_attention
      disable_flashinfer_q_quantization mla_prefill_backend use_prefill_query_quantization +flashinfer_paged_backend
      +trtllm_ragged_backend +tokenspeed_mla_min_split_kv flex_attn_block_m flex_attn_block_n flex_attn_q_block_size
      flex_attn_kv_block_size -use_prefill_decode_attention
    it needs sparse attention: >
      indexer_kv_dtype -use_fp4_indexer_cache +indexer_decode_cp +indexer_sparse_logits +indexer_logits_dtype
      sparse_mla_force_mqa +sparse_mla_shard_q +sparse_mla_shard_q_mode +sparse_mla_shard_q_min_tokens
      +sparse_mla_prefill_workspace_factor +minimax_m3_msa_decode_backend +minimax_m3_indexer_cp

mamba_config:
  refused:
    enable_stochastic_rounding: true
    +prefill_backend: FLASHINFER
    +ssu_algorithm: simple
  refused elsewhere: backend
  harmless:
    it needs stochastic rounding: stochastic_rounding_philox_rounds

kernel_config:
  refused:
    linear_backend: triton
    +linear_backend_per_quant: {nvfp4_w4a16: humming}
    moe_backend: triton
    +monokernel: true
  harmless:
    it tunes or warms up GPU kernels: >
      ir_op_priority enable_flashinfer_autotune +enable_flashinfer_mm_encoder_autotune
      +enable_rocm_segmented_attn_autotune +enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup +enable_jit_warmup
      +deepep_v2_do_expand +deepep_v2_do_cpu_sync +amd_kernels +step5_attention_backend +sparse_indexer_topk_backend
      +flashinfer_sparse_mla_kernel +rdna_hybrid_w4a16_prefill_dequant +b12x_moe_uncompressed_scales
      -enable_bf16x3_router_gemm

kernel_config.ir_op_priority:
  harmless:
    it ranks GPU kernels: rms_norm fused_add_rms_norm +gelu_and_mul_sparse +rotary_embedding +rotary_embedding_query_only

kernel_config.amd_kernels:
  harmless:
    it tunes AMD's kernels: +enabled +serving_transient_gib +disabled_routes +indexer_max_ctx +prefill_warmup

compilation_config:
  served: static_forward_context compilation_time encoder_compilation_time
  refused:
    ir_enable_torch_wrap: true
  harmless:
    the platform turns it off: mode cudagraph_mode
    a layer is plain torch here, whether or not its custom op is on: custom_ops enabled_custom_ops disabled_custom_ops
    it needs vLLM's compiler: >
      debug_dump_path cache_dir local_cache_dir compile_cache_save_format backend splitting_ops compile_mm_encoder
      compile_sizes compile_ranges_endpoints inductor_compile_config inductor_passes use_inductor_graph_partition
      pass_config dynamic_shapes_config fast_moe_cold_start static_all_moe_layers traced_files
    it needs CUDA graphs: >
      cudagraph_num_of_warmups cudagraph_capture_sizes max_cudagraph_capture_size cudagraph_copy_inputs
      cudagraph_specialize_lora +use_breakable_cudagraph cudagraph_mm_encoder encoder_cudagraph_token_budgets
      +encoder_cudagraph_max_token_budget encoder_cudagraph_max_vision_items_per_batch
      encoder_cudagraph_max_frames_per_batch +cudagraph_decoder_replay +decoder_replay_cudagraph_capture_sizes
      +decoder_replay_trim_threshold +prefill_cudagraph_capture_token_sizes +max_prefill_cudagraph_capture_tokens
      +decode_cudagraph_capture_request_sizes +max_decode_cudagraph_capture_requests +max_decode_cudagraph_capture_tokens

compilation_config.pass_config:
  harmless:
    it needs vLLM's compiler: >
      fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops fuse_allreduce_rms enable_qk_norm_rope_fusion
      fuse_rope_kvcache_cat_mla fuse_act_padding fuse_mla_dual_rms_norm fuse_rope_kvcache fuse_qk_norm_rope_kvcache
      rope_kvcache_fusion_max_token_num fi_allreduce_fusion_max_size_mb -enable_sp -fuse_gemm_comms -sp_min_token_num

compilation_config.dynamic_shapes_config:
  harmless:
    it needs vLLM's compiler: type evaluate_guards assume_32_bit_indexing

device_config:
  served: device device_type

load_config:
  served: >
    download_dir safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
    model_loader_extra_config device ignore_patterns use_tqdm_on_load pt_load_map_location +shuffle_safetensors_files
  refused:
    load_format: ipc_cache
    +release_weight_page_cache: true

offload_config:
  harmless:
    it needs offloading: offload_backend uva prefetch

offload_config.uva:
  refused:
    cpu_offload_gb: 1.0
  harmless:
    it needs offloading: cpu_offload_params

offload_config.prefetch:
  refused:
    offload_group_size: 2
  harmless:
    it needs offloading: offload_num_in_group offload_prefetch_step offload_params

aux_output_config:
  refused:
    +enable_return_routed_experts: true
  harmless:
    it needs routed experts: +compact_layers +max_bytes +object_key_prefix +object_store +object_store_extra_config

ec_manager_config:
  refused:
    +encoder_cache_manager_cls: mine.Manager
  harmless:
    it needs another manager: +manager_config

structured_outputs_config:
  served: >
    backend disable_any_whitespace disable_additional_properties reasoning_parser reasoning_parser_plugin
    enable_in_reasoning

reasoning_config:
  served: >
    reasoning_parser reasoning_start_str reasoning_end_str _enabled _reasoning_start_token_ids _reasoning_end_token_ids
    +_natural_reasoning_end_token_ids

observability_config:
  served: >
    show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces +per_request_spec_decode_metrics
    kv_cache_metrics kv_cache_metrics_sample +custom_histogram_buckets enable_mfu_metrics enable_mm_processor_stats
    enable_logging_iteration_details
  refused:
    cudagraph_metrics: true
    enable_layerwise_nvtx_tracing: true
  harmless:
    it watches the compilers of GPU kernels: jit_monitor_mode jit_monitor_verbose

profiler_config:
  served: >
    torch_profiler_dir torch_profiler_with_stack torch_profiler_with_flops torch_profiler_use_gzip
    torch_profiler_dump_cuda_time_total torch_profiler_record_shapes torch_profiler_with_memory ignore_frontend
    delay_iterations max_iterations warmup_iterations active_iterations wait_iterations
  refused:
    detailed_trace_annotation: true
    profiler: cuda
    +torch_profiler_activities: [CPU, CUDA]
  harmless:
    it needs CUDA graphs: capture_torch_profiler
    it needs the Proton profiler: >
      +proton_profiler_dir +proton_context +proton_data +proton_backend +proton_mode +proton_hook +proton_output_format
      +proton_graph_attribution

logging_config:
  served: +log_level +formatter +configure_logging +pylogging_config_file

watchdog_config:
  served: +timeout +check_interval +dump_dir

kv_events_config:
  served: enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic
  harmless:
    it needs the Rust front end: +_frontend_endpoint

ec_events_config:
  served: +enable_ec_cache_events +publisher +endpoint +replay_endpoint +buffer_steps +hwm +max_queue_size +topic
