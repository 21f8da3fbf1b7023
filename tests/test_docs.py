"""The manual's links lead somewhere, and its commands and examples are ones that Sluice takes."""

import ast
import functools
import importlib.util
import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml
from markdown_it import MarkdownIt

from router.config.keys import hash_of
from serving.cli.main import app
from serving.config.file import parse_args
from serving.config.model import Model
from serving.config.role import Autoscaling, Role
from serving.config.root import Config

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
FOLDERS = "benchmarks|configs|deploy|docs|examples|policies|router|serving|tests"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def parsed(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline(page, *kinds):
    return [each for token in parsed(page) for each in token.children or () if each.type in kinds]


def blocks(page, *languages):
    return [token.content for token in parsed(page) if token.info in languages]


def links(page):
    """The page's links within the project, each as a file and an anchor."""
    for token in inline(page, "link_open", "image"):
        path, _, anchor = (token.attrGet("href") or token.attrGet("src")).partition("#")
        if "://" not in path:
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    """The anchors of the page's headings, as GitHub makes them."""
    tokens = parsed(page)
    titles = (tokens[i + 1].content for i, each in enumerate(tokens) if each.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def typed(page):
    """The page's shell lines and inline code."""
    shell = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", " ")
    return [*shell.splitlines(), *(token.content for token in inline(page, "code_inline"))]


def calls(page, program):
    for line in typed(page):
        for words in re.findall(rf"(?:^|\$ |&& |\| |bin/){program} ([^|>&;]*)", line):
            yield shlex.split(words, comments=True)


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_every_page_is_linked_from_another():
    linked = {file for page in PAGES for file, _ in links(page) if file != page}
    assert linked >= set(PAGES) - {ROOT / "README.md"}


@each_page
def test_sluice_commands_parse(page):
    group = typer.main.get_command(app)
    for words in calls(page, "sluice"):
        command = group
        while words and hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        _, left_over, _ = command.make_parser(typer.Context(command)).parse_args(words)
        assert not left_over


@each_page
def test_make_targets_modules_and_files_exist(page):
    targets = re.findall(r"^([a-z-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for words in calls(page, "make"):
        assert {word for word in words if re.fullmatch("[a-z][a-z-]*", word)} <= set(targets)
    for module, *_ in calls(page, "python -m"):
        assert importlib.util.find_spec(module), module
    for path in re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w/.-]*", "\n".join(typed(page))):
        assert (ROOT / path).exists()


def as_args(example):
    """Complete an example, which is a whole Serve file or a few keys from any level of `args`."""
    if "applications" in example:
        return example["applications"][0]["args"]

    def fits(kind):
        return example.keys() <= {field.alias for field in kind.model_fields.values()}

    model = {"name": "chat", "model": "org/model"}
    if fits(Config):
        objectives = [{"name": "interactive", "priority": 10}, {"name": "batch", "priority": -10}]
        return {"models": [model], "objectives": objectives} | example
    if fits(Model):
        return {"models": [model | example]}
    if fits(Role):
        return {"models": [model | {"roles": [example]}]}
    assert fits(Autoscaling), example
    return {"models": [model | {"autoscaling": {"maxReplicas": 2} | example}]}


@each_page
def test_examples_are_valid(page):
    for block in blocks(page, "python"):
        ast.parse(block)
    for block in blocks(page, "yaml"):
        filled = re.sub(r"sha256:\.\.\.", lambda at: hash_of(b"key %d" % at.start()), block)
        parse_args(as_args(yaml.safe_load(filled)))
