from vllm_gaudi.plugin.patches import backports

collect_ignore_glob = [] if backports.MODULES else ["test_*.py"]
