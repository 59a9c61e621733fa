"""What the manual tells its readers to call and to type. Variables, metrics and JSON are tested beside their code."""

import inspect
import re
import subprocess

import pytest
import torch

from tests.support.devices import ROOT
from tests.support.toy import plain_attention
from vllm_gaudi import ops

PAGES = {page: page.read_text() for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
OPS_PAGE = PAGES[ROOT / "docs" / "ops.md"]
CALLS = re.findall(r"`(\w+)\((.*?)\)`", " ".join(re.findall(r"^\| (`.*?) \|", OPS_PAGE, re.MULTILINE)))
TARGETS = sorted({target for text in PAGES.values() for target in re.findall(r"(?m)(?:^|`)make ([a-z-]+)", text)})


def test_the_page_on_ops_names_each_of_them():
    assert [name for name in ops.__all__ if not re.search(rf"`{name}\b", OPS_PAGE)] == []


@pytest.mark.parametrize(("name", "arguments"), CALLS)
def test_each_op_takes_its_arguments_as_written(name, arguments):
    written = [argument for argument in arguments.split(", ") if argument != "..."]
    positional = [argument for argument in written if not argument.endswith("=")]
    named = {argument.removesuffix("="): None for argument in written if argument.endswith("=")}
    bound = inspect.signature(getattr(ops, name)).bind(*positional, **named)
    assert [bound.arguments[argument] for argument in positional] == positional


def test_the_example_on_that_page_attends_to_what_it_has_written():
    names = {}
    exec(re.search(r"```python\n(.*?)```", OPS_PAGE, re.DOTALL)[1], names)
    keys, values = (stored[3 * 128][None] for stored in names["cache"].tensors())
    expected = plain_attention(
        torch.ones(1, 8, 64), keys, values, ops.AttentionRule(0.125)
    )  # of one key, for any query
    torch.testing.assert_close(names["output"], expected)


@pytest.mark.parametrize("target", TARGETS)
def test_each_make_target_has_a_command(target):
    command = ["make", "--dry-run", "--always-make", "--no-print-directory", target]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    installing = ("locks/install.sh", "touch")
    own_commands = [line for line in done.stdout.splitlines() if not line.startswith(("make", *installing))]
    assert own_commands or (target == "install" and done.stdout.startswith(installing))


def test_each_url_of_a_clone_has_the_host_that_an_older_pip_needs():
    urls = [url for text in PAGES.values() for url in re.findall(r"git\+file://\S*", text)]
    assert urls
    assert [url for url in urls if not url.startswith("git+file://localhost")] == []


def test_each_link_leads_to_a_file_and_a_heading():
    broken = []
    for page, text in PAGES.items():
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            titles = re.findall(r"(?m)^#+ (.*)", PAGES.get(target, ""))
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            if not target.exists() or (heading and heading not in anchors):
                broken.append(f"{page.name}: {path}#{heading}")
    assert broken == []
