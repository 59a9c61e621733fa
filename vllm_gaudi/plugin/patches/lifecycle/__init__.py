"""These patch how a server starts and stops."""

MODULES = (
    "device_flag",
    "consumer_embeddings",
    "pooling_defaults",
    "speech_defaults",
    "review",
    "sparse_refusal",
    "start_failure",
    "unanswered_calls",
    "lost_host",
    "group_signal",
    "second_signal",
    "exit_status",
    "shutdown_cache",
)
