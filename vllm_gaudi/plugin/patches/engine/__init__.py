"""These patch the engine's process, which schedules the steps."""

MODULES = (
    "adapter_hashes",
    "grammar_guard",
    "heartbeat",
    "idle_warmup",
    "nixl_connector",
    "scheduler_rules",
    "sleep",
    "snapshot_count",
)
