"""The manual's Python examples run, its commands parse, and its links lead somewhere."""

import ast
import re
import shlex
import warnings
from argparse import _SubParsersAction
from pathlib import Path
from urllib.parse import unquote, urlsplit

import peft
import pytest
import torch
import transformers
from markdown_it import MarkdownIt

import quantlinear as ql
from quantlinear.cli import build_parser, options
from tests.formats import writers
from tests.models import IDS, SIZES, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NEEDS_A_GPU = re.compile(r"cuda|max_memory=\{0")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, *languages):
    return [token for token in tokens(page) if token.type == "fence" and token.info in languages]


def write_stand_in(path):
    """A tiny model or adapter in the place of a hub name or a path. The name tells which kind."""
    name, folder = str(path).lower(), path.parent if path.suffix == ".pt" else path
    folder.mkdir(parents=True, exist_ok=True)
    if "adapter" in name or "lora" in name:
        peft.get_peft_model(tiny_model(), peft.LoraConfig(init_lora_weights=False)).save_pretrained(folder)
        return
    if path.suffix == ".pt":
        writers.write_model(folder, writers.every(writers.alpaca_v1), file=path.name)
    elif "gptq" in name:
        writers.write_model(folder, writers.every(writers.gptq), {"quant_method": "gptq", "bits": 4})
    elif "bnb" in name:
        writers.write_model(folder, writers.every(writers.bnb_4bit), {"load_in_4bit": True})
    else:
        tiny_model().save_pretrained(folder)
    tiny_tokenizer("{{ messages[-1].content }}").save_pretrained(folder)
    # Any token ends the answer, however many an example asks for.
    transformers.GenerationConfig(eos_token_id=list(range(SIZES["vocab_size"]))).save_pretrained(folder)


def given_names():
    """What an example may use without defining it. Those of one page run in order, and share their names."""
    write_stand_in(Path("float"))
    model = ql.load("float", ql.QuantConfig(4, 32))
    model.save_pretrained("saved")
    arguments = transformers.TrainingArguments("run", max_steps=1, use_cpu=True, report_to=[])
    layer = model.model.layers[0].mlp.up_proj
    return {
        **{"ql": ql, "torch": torch, "transformers": transformers, "peft": peft, "warnings": warnings},
        **{"name": "float", "folder": "saved", "model": model, "tokenizer": tiny_tokenizer(), "ids": IDS},
        **{"arguments": arguments, "data": [{"input_ids": row, "labels": row} for row in IDS]},
        **{"weight": layer.packed, "x": torch.randn(1, layer.in_features)},
    }


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    names = given_names()
    for block in blocks(page, "python"):
        tree = ast.parse("\n" * (block.map[0] + 1) + block.content, page)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and re.fullmatch(r"[\w-]+(/[\w.-]+)+", str(node.value)):
                if not Path(node.value).exists():
                    write_stand_in(Path(node.value))
        if NEEDS_A_GPU.search(block.content):  # its imports are all that can run everywhere
            tree.body = [line for line in tree.body if isinstance(line, ast.Import | ast.ImportFrom)]
        with warnings.catch_warnings():
            exec(compile(tree, page, "exec"), names)


def command_lines(page):
    """The words of each command in the page's shell blocks, with optional `[parts]` included."""
    for block in blocks(page, "", "sh", "bash", "console"):
        for line in block.content.replace("\\\n", " ").splitlines():
            for command in re.split(r"&&|;|\s\|\s", line):
                if re.match(r"\s*(quantlinear|python) ", command):
                    yield [word.strip("[]") for word in shlex.split(command, comments=True)]


@every_page
def test_commands_parse(page, monkeypatch):
    monkeypatch.setattr(options, "_device", torch.device)  # the machine need not have it
    parser = build_parser()
    (commands,) = (action.choices for action in parser._actions if isinstance(action, _SubParsersAction))
    for command in commands.values():
        command.allow_abbrev = False
    for program, *words in command_lines(page):
        if program == "python":
            assert not words[0].startswith(("benchmarks/", "examples/")) or (ROOT / words[0]).is_file()
        elif "--help" not in words:
            assert parser.parse_args(words).run
    # A command in running text is often a part of one, so only its name and options are checked.
    for token in tokens(page):
        if token.type == "code_inline" and (found := re.match(r"quantlinear ([a-z]+)\b", token.content)):
            assert found[1] in commands, token.content
            known = commands[found[1]]._option_string_actions
            assert set(re.findall(r"(?<= )--[\w-]+", token.content)) <= set(known), token.content


def anchors(page):
    """As GitHub derives them from the headings."""
    found = list(tokens(page))
    titles = (found[index + 1] for index, token in enumerate(found) if token.type == "heading_open")
    texts = ("".join(child.content for child in title.children) for title in titles)
    return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in texts}


@every_page
def test_links_lead_somewhere(page):
    broken = []
    for token in tokens(page):
        link = urlsplit(token.attrs.get("href") or token.attrs.get("src") or "")
        if not link.scheme and (link.path or link.fragment):
            target = page.parent / unquote(link.path) if link.path else page
            if not target.exists() or (link.fragment and link.fragment not in anchors(target)):
                broken.append(link.geturl())
    assert not broken


def test_the_checks_find_examples_and_commands():
    assert blocks(PAGES[0], "python")
    assert any(words[:2] == ["quantlinear", "generate"] for words in command_lines(PAGES[0]))
