"""Packaging of vllm_gaudi."""

from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
REQUIREMENTS = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if line and line[0] != "#"]
WITHOUT_A_CARD = [
    "vllm==0.36.0; python_version >= '3.11'",
    "transformers==5.25.1; python_version >= '3.11'",
    "vllm==0.26.0; python_version < '3.11'",
    "transformers==5.13.1; python_version < '3.11'",
    "xgrammar==0.2.3; python_version < '3.11'",
]

setup(
    name="vllm-gaudi",
    version="0.1.0",
    description="An independent vLLM hardware plugin for Intel Gaudi",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.10",
    packages=find_packages(include=["vllm_gaudi*"]),
    package_data={"vllm_gaudi": ["py.typed"]},
    install_requires=REQUIREMENTS,
    extras_require={"vllm": WITHOUT_A_CARD, "nixl": ["nixl>=1.5.2,<2"]},
    entry_points={
        "vllm.platform_plugins": ["gaudi = vllm_gaudi:register_platform"],
        "vllm.general_plugins": ["gaudi = vllm_gaudi:register_layers"],
        "console_scripts": ["vllm-gaudi = vllm_gaudi.cli.main:main"],
    },
)
