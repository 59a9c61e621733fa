from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, generate, open_llm
from tests.support.processes import isolated
from tests.support.speculation import NGRAMS


def scenario(folder, **options):
    llm = open_llm(folder, speculative_config=NGRAMS, disable_log_stats=False, **options)
    generate(llm, [[200, 201]], allowed_token_ids=list(range(100)), presence_penalty=2, frequency_penalty=2)
    return {metric.name: metric.value for metric in llm.get_metrics() if "spec_decode_num_draft" in metric.name}


def test_a_text_that_never_repeats_has_no_drafts():
    counts = isolated(DEVICES[0], scenario, tiny("llama")[0], **EAGER)
    assert counts == {"vllm:spec_decode_num_drafts": 0, "vllm:spec_decode_num_draft_tokens": 0}
