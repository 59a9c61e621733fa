import os


def scenario():
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm_gaudi.plugin.patches.lifecycle import device_flag
    from vllm_gaudi.plugin.patches.patch import install

    install(device_flag)
    os.environ["VLLM_GAUDI_DEVICE"] = "auto"
    args = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--device", "cpu"])
    return args.device_ids, os.environ["VLLM_GAUDI_DEVICE"]


def test_device_is_not_taken_for_device_ids(in_vllm):
    assert in_vllm(scenario) == (None, "cpu")
