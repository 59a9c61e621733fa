# Alert rules for Prometheus. Name this file in `rule_files`, or put its groups into a PrometheusRule.
groups:
  - name: vllm-gaudi
    rules:
      - alert: GaudiServerIsGone
        expr: max_over_time(vllm_gaudi:device_info[30m]) and on (job, instance) up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} no longer answers. Its last ERROR lines have the cause."
      - alert: GaudiEngineHasStalled
        expr: vllm:num_requests_running > 0 and increase(vllm_gaudi:real_tokens_total[5m]) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has running requests, and has finished no step for minutes. Restart it."
      - alert: GaudiRequestsFail
        expr: increase(vllm:request_success_total{finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} end with an error. Its log says why."
      - alert: GaudiServesOnTheCpu
        expr: vllm_gaudi:device_info{device="cpu"}
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves without a card. --device hpu makes that an error."
      - alert: GaudiCompilesWhileServing
        expr: increase(vllm_gaudi:compiles_after_warmup_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} wait for compiles. Unset VLLM_SKIP_WARMUP, or see its log."
      - alert: GaudiMemoryIsNearlyFull
        expr: >-
          vllm_gaudi:device_memory_used_bytes / vllm_gaudi:device_memory_total_bytes > 0.99
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} may run out of memory. Lower --gpu-memory-utilization."
      - alert: GaudiPreemptsRequests
        expr: increase(vllm:num_preemptions_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.instance }} is too small for its load. Lower --max-num-seqs, or add cards."
      - alert: GaudiRequestsQueue
        expr: min_over_time(vllm:num_requests_waiting[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests have queued at {{ $labels.instance }} for a quarter of an hour. Add a replica."
