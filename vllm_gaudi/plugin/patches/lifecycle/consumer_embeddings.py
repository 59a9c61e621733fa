"""Keeps a server with a KV connector from taking an image's embeddings, which we do not serve.

0.36.0 turns --enable-mm-embeds on for it, late enough that the engine would refuse a flag that nobody has passed.
"""

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config.vllm:VllmConfig._resolve_mm_embedding_inputs", on_0_26=False)
def leave_embeddings_off(original: Original, config: object) -> None:
    """A decode server gets the images themselves."""
