"""These patch the engine's process, which schedules the steps."""

MODULES = (
    "adapter_hashes",
    "grammar_guard",
    "heartbeat",
    "idle_warmup",
    "nixl_connector",
    "scheduler_rules",
    "sleep",
    "small_cache",
    "snapshot_count",
    "token_marks",
)
