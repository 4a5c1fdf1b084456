"""Runs the commands and the Python of the manual's first pages, and checks the links and names of every page."""

import argparse
import json
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from bsf_jax.analysis import FAMILIES
from bsf_jax.cli.main import make_parser
from bsf_jax.config import FIELDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

# The pages run as written, except for these substitutions, and a tiny random model in GPT-2's place.
SUBSTITUTIONS = {
    r"--layer 6": "--layer 1 --context-length 64",
    r"--tokens \de\d": "--tokens 6000",
    r"num_blocks=\d+": "num_blocks=16",
    r"train\.tokens=\de\d": "train.tokens=4000",
    r"--text speeches": "--text corpus/",  # so small a sample of the speeches would hold no months
    r'mean_code\("October"\)': 'mean_code("March")',  # a random model has no block for all the months
}

NOT_OUR_FLAGS = {"--build-arg", "--config.a.b", "--nv", "--second-data", "--toy"}  # of other programs, or a pattern


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def inline_parts(page, kind):
    return [child for token in parse(page) for child in token.children or () if child.type == kind]


def anchors(page):
    """Returns the ids that GitHub gives a page's headings."""
    tokens = parse(page)
    titles = [tokens[index + 1] for index, token in enumerate(tokens) if token.type == "heading_open"]
    texts = ["".join(child.content for child in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in texts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = [link.attrs["href"] for link in inline_parts(page, "link_open")]
    links += [image.attrs["src"] for image in inline_parts(page, "image")]
    broken = []
    for link in links:
        if link.startswith("https://"):
            continue
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    listed = {link.attrs["href"] for link in inline_parts(ROOT / "README.md", "link_open")}
    assert not {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} - listed


def test_the_code_map_names_real_paths_and_every_folder():
    spans = {span.content for span in inline_parts(ROOT / "docs/code-map.md", "code_inline")}
    paths = {span for span in spans if "/" in span}
    assert not {path for path in paths if not (ROOT / path).exists()}
    assert not {f"bsf_jax/{init.parent.name}/" for init in ROOT.glob("bsf_jax/*/__init__.py")} - paths


def flags_of(parser):
    flags = set()
    for action in parser._actions:
        flags.update(action.option_strings)
        if isinstance(action, argparse._SubParsersAction):
            flags = flags.union(*map(flags_of, action.choices.values()))
    return flags


def test_every_flag_setting_and_python_name_in_the_manual_exists():
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    code = [span.content for page in pages for span in inline_parts(page, "code_inline")]
    code += [block.content for page in pages for block in parse(page) if block.type == "fence"]
    lines = "\n".join(code).replace("\\\n", " ").splitlines()
    ours = "\n".join(line for line in lines if line.startswith(("bsf ", "--")))
    flags = set(re.findall(r"(?<![\w=-])--[a-z][\w.-]*", ours))
    assert flags - flags_of(make_parser()) - {f"--config.{key}" for key in FIELDS} <= NOT_OUR_FLAGS

    sections = "|".join({key.split(".")[0] for key in FIELDS if "." in key})
    settings = {found[0] for line in lines if (found := re.match(rf"({sections})\.\w+(?==|$)", line))}
    assert not settings - FIELDS.keys()

    text = "\n".join(lines)
    for module, names in re.findall(r"from (bsf_jax[\w.]*) import (.*)", text):
        exec(f"from {module} import {names}")
    for name in re.findall(r"\bbsf_jax(?:\.\w+)+", text):
        pkgutil.resolve_name(name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty working directory, but for a `corpus/` of sentences about months."""
    monkeypatch.chdir(tmp_path)
    months = FAMILIES["months"]
    sentences = [template.replace("{}", month) for template in months.templates for month in months.labels]
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in sentences))
    return tmp_path


def run_command(words, run):
    """Runs one line of a page. Setting up takes minutes and a network, so it is only checked against the project."""
    program, *arguments = words
    if program == "make":
        assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "pip":
        extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
        assert arguments[1] in [".", *(f".[{extra}]" for extra in extras)]
    elif program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
    else:
        assert program == "bsf"
        exit_code, _, errors = run(*arguments)
        assert exit_code == 0, f"{shlex.join(words)}\n{errors}"


def run_page(name, run, model):
    """Runs a page's fenced blocks in order, and returns the variables of its Python."""
    variables = {}
    for block in parse(ROOT / name):
        if block.type != "fence":
            continue
        source = block.content
        for pattern, substitute in SUBSTITUTIONS.items():
            source = re.sub(pattern, substitute, source)
        source = source.replace("openai-community/gpt2", str(model))
        if block.info == "python":
            exec(compile(source, name, "exec"), variables)
        else:
            assert block.info == "sh"
            for line in source.replace("\\\n", " ").splitlines():
                run_command(shlex.split(line, comments=True), run)
    return variables


def test_the_readme_runs(folder, run, tiny_gpt2):
    variables = run_page("README.md", run, tiny_gpt2[0])
    assert variables["reconstruction"].shape == variables["x"].shape
    assert (folder / "codes/first/report.html").exists()
    assert (folder / "exports/first/blocks.json").exists()


def test_the_tutorial_runs(folder, run, tiny_gpt2):
    variables = run_page("docs/tutorial.md", run, tiny_gpt2[0])
    assert len(list(folder.glob("speeches/*.txt"))) == 249
    assert (folder / "months.png").exists()
    assert variables["steering"].changed.any()
