"""Puts off patches of a model's own module. Importing one takes seconds, which other models should not pay."""

from vllm_gaudi.plugin.patches.patch import Original, Patch, patch

TRANSFORMERS_CODE = "vllm.model_executor.models.transformers.multimodal"


def when_a_processor_is_made(*later: Patch) -> Patch:
    """Each is declared with `if_imported`."""

    def install_first(original: Original, *args: object, **kwargs: object) -> None:
        for each in later:
            each.install()
        original(*args, **kwargs)

    return patch("vllm.multimodal.processing.context:BaseProcessingInfo.__init__")(install_first)
