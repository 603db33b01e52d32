"""`quantlinear generate`."""

import re

import pytest
import torch

import quantlinear as ql
from quantlinear.cli import main
from tests.adapters import adapted
from tests.models import tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '>' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("chat")
    tiny_model(eos_token_id=None).save_pretrained(path)
    tiny_tokenizer(TEMPLATE).save_pretrained(path)
    return path


@pytest.fixture
def generate(folder, capsys):
    def run(*options, status=0, model=folder):
        assert main(["generate", str(model), "--prompt", "Hi", "--max-new-tokens", "9", *options]) == status
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("options", "text"),
    [((), "[user]Hi>"), (("--system", "Be"), "[system]Be[user]Hi>"), (("--raw",), "Hi")],
)
def test_the_answer_is_on_stdout_and_the_report_on_stderr(generate, folder, options, text):
    output = generate("--bits", "4", "--group-size", "32", "--device", "cpu", *options)
    model, tokenizer = ql.load(folder, ql.QuantConfig(4, 32)), tiny_tokenizer()
    answer = model.generate(torch.tensor([tokenizer(text).input_ids]), max_new_tokens=9)[0, len(text) :]
    assert output.out == tokenizer.decode(answer, skip_special_tokens=True) + "\n"
    assert re.search(rf"[\d.]+ tokens/s over 9 tokens.* prompt of {len(text)}", output.err)
    assert "0.1 MiB of weights" in output.err and ql.explain(model).layers[0].kernel in output.err
    assert "Loading weights" in output.err


def test_sampling_follows_the_seed(generate):
    sampled = [generate("--temperature", "2", "--top-p", "0.9", "--seed", seed).out for seed in "112"]
    assert sampled[0] == sampled[1] != sampled[2]
    assert (
        generate("--top-k", "1").out == generate("--temperature", "0", "--top-p", "0.5").out == generate().out
    )


def test_compiling_gives_the_same_answer_and_is_timed_apart(generate, monkeypatch):
    monkeypatch.setattr("quantlinear.hf.compiling._inductor", lambda graph, inputs: graph)
    compiled, eager = (generate("--bits", "4", "--device", "cpu", *more) for more in (["--compile"], []))
    assert compiled.out == eager.out
    assert "compiling took" in compiled.err and "compiling" not in eager.err


def test_generation_ends_with_the_context(generate):
    assert "over 2 tokens" in generate("--raw", "--prompt", "x" * 126).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--group-size", "3"), "group_size must be 8 or more"),
        (("--bits", "2", "--codebook", "NF4"), "needs bits=4"),
        (("--temperature", "-1"), "temperature must be 0 or more"),
        (("--top-p", "nan"), "top_p must be"),
        (("--max-new-tokens", "0"), "max_new_tokens must be 1 or more"),
        (("--raw", "--prompt", ""), "the prompt is empty"),
        (("--raw", "--system", "Be"), "needs a chat template"),
        (("--prompt", "x" * 200), "context is 128"),
    ],
)
def test_bad_options_get_one_clear_line(generate, options, message):
    output = generate(*options, status=1)
    assert not output.out and message in output.err.splitlines()[-1]


def test_a_model_without_a_tokenizer_can_borrow_one(generate, folder, tmp_path):
    tiny_model(eos_token_id=None).save_pretrained(tmp_path)
    assert "has no tokenizer" in generate(model=tmp_path, status=1).err
    assert generate("--tokenizer", str(folder), model=tmp_path).out == generate().out
    assert "neither a folder nor" in generate(model=tmp_path / "absent", status=1).err


def test_an_adapter_has_its_bases_tokenizer_unless_it_brings_its_own(generate, folder, tmp_path):
    adapted(ql.load(folder)).save_pretrained(tmp_path)
    assert generate(model=tmp_path).out == generate("--lora", str(tmp_path)).out != generate().out
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert "prompt of 3" in generate(model=tmp_path).err
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    assert "prompt of 2" in generate(model=tmp_path).err
