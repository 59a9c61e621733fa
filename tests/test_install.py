"""Which vLLM `make install` takes, and where it puts it."""

import os
import subprocess
import sys

import pytest

from tests.support.devices import ROOT


def add_distribution(folder, name, version):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def python_with(folder, torch, has_bridge):
    """A Python that sees only these packages."""
    add_distribution(folder, "torch", torch)
    if has_bridge:
        add_distribution(folder, "habana-torch-plugin", "1.24")
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nshift\nPYTHONPATH={folder} exec {sys.executable} -S "$@"\n')  # without -E
    python.chmod(0o755)
    return python


WITHOUT_A_BRIDGE = "0.36.0" if sys.version_info >= (3, 11) else "0.26.0"


@pytest.mark.parametrize(
    ("torch", "has_bridge", "asked", "expected"),
    [
        ("2.11.0a0+git5", True, None, ".venv 0.26.0"),
        ("2.9.0", True, None, ".venv 0.26.0"),
        ("2.13.0+hpu", True, None, ".venv 0.36.0"),
        ("2.14.1", True, None, ".venv 0.36.0"),
        ("2.11.0", False, None, f".venv {WITHOUT_A_BRIDGE}"),
        ("2.11.0", True, "0.36.0", ".venv-0.36.0 0.36.0"),
        ("2.14.1", True, "0.26.0", ".venv-0.26.0 0.26.0"),
        ("2.14.1", True, "0.36.0", ".venv 0.36.0"),
        ("2.14.1", True, "", ".venv 0.36.0"),  # as the Dockerfile gives it
    ],
)
def test_the_bridges_torch_chooses_the_line(tmp_path, torch, has_bridge, asked, expected):
    command = ["make", "--dry-run", "--always-make", "install", f"PYTHON={python_with(tmp_path, torch, has_bridge)}"]
    env = {"PATH": os.environ["PATH"], **({} if asked is None else {"VLLM": asked})}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, check=True)
    assert f"locks/install.sh {expected} " in done.stdout


def test_an_environment_made_beside_a_bridge_keeps_its_line_without_being_told_its_python(tmp_path):
    (tmp_path / ".venv" / "bin").mkdir(parents=True)
    python_with(tmp_path / ".venv" / "bin", "2.11.0", has_bridge=True)
    for name in ("Makefile", "locks", "setup.py"):
        (tmp_path / name).symlink_to(ROOT / name)
    command = ["make", "--dry-run", "install"]
    done = subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    assert "locks/install.sh .venv 0.26.0 " in done.stdout


@pytest.mark.parametrize(("held", "is_kept"), [("0.36.0+empty", True), ("0.26.0+empty", False), ("0.35.0", False)])
def test_an_environment_of_another_line_is_made_anew(tmp_path, held, is_kept):
    venv = tmp_path / "venv"
    add_distribution(venv / "lib" / "python3.11" / "site-packages", "vllm", held)
    (venv / "bin").mkdir()
    (venv / "bin" / "uv").touch(0o755)
    subprocess.run([ROOT / "locks" / "environment.sh", venv, "false", "0.36.0"], capture_output=True)  # it makes none
    assert venv.exists() == is_kept


def test_an_unknown_line_is_refused_before_anything_is_removed(tmp_path):
    add_distribution(tmp_path / "lib" / "python3.11" / "site-packages", "vllm", "0.36.0")
    done = subprocess.run([ROOT / "locks" / "install.sh", tmp_path, "0.35.0"], capture_output=True, text=True)
    assert "Choose one of: 0.26.0 0.36.0" in done.stderr
    assert (tmp_path / "lib").exists()
