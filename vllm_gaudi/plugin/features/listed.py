"""Lists the features."""

from vllm_gaudi.plugin.features.feature import Feature
from vllm_gaudi.plugin.features.images import Images
from vllm_gaudi.plugin.features.long_rope import LongRope
from vllm_gaudi.plugin.features.lora import Lora
from vllm_gaudi.plugin.features.nixl import Nixl
from vllm_gaudi.plugin.features.offload import Offload
from vllm_gaudi.plugin.features.pipeline import Pipeline
from vllm_gaudi.plugin.features.pooling import Pooling
from vllm_gaudi.plugin.features.prompt_embeddings import PromptEmbeddings
from vllm_gaudi.plugin.features.replicas import Replicas
from vllm_gaudi.plugin.features.sampling import Sampling
from vllm_gaudi.plugin.features.speculation import Speculation
from vllm_gaudi.plugin.features.speech import Speech

# Each method is called on them in this order. `Sampling` is last, since it gives the head that no other has given.
FEATURES: tuple[type[Feature], ...] = (
    Pooling,
    Images,
    Speech,
    PromptEmbeddings,
    LongRope,
    Lora,
    Pipeline,
    Replicas,
    Offload,
    Nixl,
    Speculation,
    Sampling,
)
