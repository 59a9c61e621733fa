"""`make backport`, on a scratch repository."""

import shutil
import subprocess
import sys

import pytest

from tests.support.devices import ROOT

BRANCH = "releases/v0.1"


class Repository:
    def __init__(self, path):
        self.path = path
        for folder in (".ci", ".venv/bin", "locks", "tests/step"):
            (path / folder).mkdir(parents=True)
        for name in ("Makefile", ".ci/backport.sh", ".gitignore", "locks/choose.py"):
            shutil.copy(ROOT / name, path / name)
        (path / ".venv/bin/python").write_text(
            f'#!/bin/sh\nPYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec {sys.executable} "$@"\n'
        )
        (path / ".venv/bin/python").chmod(0o755)
        (path / "tests/step/test_value.py").write_text("from value import VALUE\ndef test_it(): assert VALUE > 0\n")
        self.git("init", "-b", "main")
        self.git("config", "user.name", "test")
        self.git("config", "user.email", "test@example.com")
        self.commit(1)
        self.git("branch", BRANCH)

    def git(self, *args):
        return subprocess.run(["git", *args], cwd=self.path, check=True, capture_output=True, text=True).stdout.strip()

    def commit(self, value):
        (self.path / "value.py").write_text(f"VALUE = {value}\n")
        self.git("add", "-A")
        self.git("commit", "-m", f"Set {value}")

    def backport(self, branch=BRANCH):
        (self.path / "value.py").write_text("unsaved work")
        before = self.git("status", "--porcelain", "--branch"), self.git("worktree", "list")
        command = ["make", "backport", "COMMIT=HEAD", f"TO={branch}"]
        done = subprocess.run(command, cwd=self.path, capture_output=True, text=True)
        assert (self.git("status", "--porcelain", "--branch"), self.git("worktree", "list")) == before
        assert (self.path / "value.py").read_text() == "unsaved work"
        return done


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path)


def test_a_clean_pick_records_its_origin(repository):
    repository.commit(2)
    assert repository.backport().returncode == 0
    assert f"cherry picked from commit {repository.git('rev-parse', 'main')}" in repository.git("log", "-1", BRANCH)
    assert "already has this change" in repository.backport().stderr


@pytest.mark.parametrize(
    ("values", "branch", "message"),
    [([2, 3], BRANCH, "Conflicts:\nvalue.py"), ([-1], BRANCH, "quick tests fail"), ([2], "releases/v9", "no branch")],
)
def test_a_failure_says_why_and_changes_nothing(repository, values, branch, message):
    before = repository.git("rev-parse", BRANCH)
    for value in values:
        repository.commit(value)
    done = repository.backport(branch)
    assert done.returncode and message in done.stderr
    assert repository.git("rev-parse", BRANCH) == before
