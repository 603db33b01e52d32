"""`quantlinear finetune`."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from tokenizers.trainers import BpeTrainer

import quantlinear as ql
from quantlinear.cli import main
from quantlinear.lora import data
from quantlinear.lora.data import collate, read_documents, windows
from tests.adapters import assert_close, quantized
from tests.models import dense_twin, logits, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ raise_exception('no such role') if m.role == 'cat' }}"
    "[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
)
RECORDS = [
    *({"text": f"{number} and {number} make {2 * number}."} for number in range(5)),
    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello there"}]},
]
LINES = [json.dumps(record) for record in RECORDS]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model().save_pretrained(folder)
    tiny_tokenizer(TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture
def finetune(base, tmp_path, capsys):
    def run(*options, output="out", lines=LINES, status=0):
        (tmp_path / "data.jsonl").write_text("\n".join(lines))
        command = ["finetune", str(base), str(tmp_path / "data.jsonl"), "--output", str(tmp_path / output)]
        defaults = "--device=cpu --group-size=32 --rank=4 --batch-size=2 --max-steps=8 --learning-rate=0.01"
        assert main([*command, *defaults.split(), *options]) == status
        return capsys.readouterr()

    return run


def adapter_in(folder):
    return load_file(folder / "adapter_model.safetensors")


def test_it_learns_and_writes_a_plain_adapter(finetune, tmp_path):
    output = finetune()
    assert "8/8" in output.err and "loss" in output.out
    assert not (tmp_path / "out/model.safetensors").exists()
    tensors = adapter_in(tmp_path / "out")
    assert len(tensors) == 28 and "base_model.model.model.layers.0.self_attn.k_proj.lora_B.weight" in tensors
    dense = peft.PeftModel.from_pretrained(dense_twin(quantized()), tmp_path / "out")
    assert_close(logits(ql.load(tmp_path / "out")), logits(dense))
    batch = collate(read_documents(tmp_path / "data.jsonl", tiny_tokenizer(TEMPLATE)))
    assert dense(**batch).loss < 0.85 * quantized()(**batch).loss


def test_an_adapter_and_its_checkpoints_run_on_the_base_that_they_were_trained_on(finetune, base, tmp_path):
    finetune("--save-steps=4")
    expected = logits(ql.load(tmp_path / "out"))
    for name in ("out", "out/checkpoint-8"):
        merged = tmp_path / f"merged-{len(name)}"
        assert main(["export", str(base), str(merged), "--format=dense", f"--lora={tmp_path / name}"]) == 0
        assert_close(logits(ql.load(merged)), expected)
    command = [
        "finetune",
        str(tmp_path / "out"),
        str(tmp_path / "data.jsonl"),
        f"--output={tmp_path / 'more'}",
    ]
    assert main([*command, f"--tokenizer={base}"]) == 1


# An epoch is three steps.
@pytest.mark.parametrize(("save_steps", "killed_at"), [(2, 6), (3, 6), (5, 5)])
def test_a_run_killed_while_saving_resumes_exactly(finetune, tmp_path, monkeypatch, save_steps, killed_at):
    options = "--dropout=0.1", f"--save-steps={save_steps}"
    finetune(*options, output="unbroken")
    save = transformers.TrainerState.save_to_json

    def dying(state, path):
        if state.global_step < killed_at:
            return save(state, path)
        with open(path, "w") as file:
            file.write('{"global_st')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(transformers.TrainerState, "save_to_json", dying)
        finetune(*options, status=130)
    assert "add --resume" in finetune(*options, status=1).err
    for _ in range(2):  # the second time, the run has ended
        finetune(*options, "--resume")
        torch.testing.assert_close(
            adapter_in(tmp_path / "out"), adapter_in(tmp_path / "unbroken"), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("stored", "instructions", "trained"),
    [("bfloat16", True, "bfloat16"), ("bfloat16", False, "float32"), ("float16", True, "float32")],
)
def test_the_default_dtype_on_a_cpu_is_the_one_in_the_help(
    stored, instructions, trained, tmp_path, monkeypatch, capsys
):
    with pytest.raises(SystemExit):
        main(["finetune", "--help"])
    assert "but float32 on a CPU unless the model is bfloat16" in " ".join(capsys.readouterr().out.split())
    tiny_model(dtype=getattr(torch, stored)).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "a.txt").write_text("Some text")
    runs = []
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: instructions)
    monkeypatch.setattr(transformers.Trainer, "train", lambda trainer, **_: runs.append(trainer))
    paths = str(tmp_path), str(tmp_path / "a.txt"), f"--output={tmp_path / 'out'}"
    assert main(["finetune", *paths, "--device=cpu", "--bits=4"]) == 0
    assert (runs[0].model.dtype, runs[0].args.bf16) == (getattr(torch, trained), trained == "bfloat16")


def test_no_folder_is_overwritten_or_resumed_with_other_settings(finetune, tmp_path):
    finetune("--max-steps=1")
    assert "rank=4, not 8" in finetune("--max-steps=1", "--resume", "--rank=8", status=1).err
    assert "other data" in finetune("--max-steps=1", "--resume", lines=LINES[1:], status=1).err
    assert "dtype=None" in finetune("--max-steps=1", "--resume", "--dtype=bfloat16", status=1).err
    assert "not an empty folder" in finetune("--resume", output=".", status=1).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--rank=0"], "rank must be at least 1"),
        (["--dropout=1"], "below 1"),
        (["--learning-rate=nan"], "learning_rate must be"),
        (["--dtype=float16"], "would underflow"),
        (["--target=c_attn"], "not found"),
        (["--learning-rate=1e30"], "training diverged"),
    ],
)
def test_bad_settings_get_one_line_and_no_adapter(finetune, tmp_path, options, message):
    assert message in finetune(*options, status=1).err
    assert not list(tmp_path.glob("out/**/adapter_model.*"))
    finetune("--max-steps=1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "not one JSON object"),
        ("[1]", 'either "text" or "messages"'),
        ('{"prompt": "a"}', 'either "text" or "messages"'),
        ('{"text": "a", "messages": []}', 'either "text" or "messages"'),
        ('{"text": 5}', '"text" must be a string'),
        ('{"text": " "}', "not blank"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
        ('{"messages": []}', "not empty"),
        ('{"messages": [{"content": "a"}]}', 'message 1 must be an object with a "role"'),
        ('{"messages": [{"role": "user", "content": null}]}', 'string as its "content"'),
        ('{"messages": [{"role": "cat", "content": "a"}]}', "no such role"),
    ],
)
def test_a_bad_record_gets_its_line_number(finetune, tmp_path, line, message):
    error = finetune(lines=[LINES[0], "", line], status=1).err
    assert "data.jsonl, line 3: " in error and message in error and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("name", "lines"), [("a.jsonl", LINES), ("a.txt", ["First line", "  second"])])
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, name, lines):
    def read(content):
        (tmp_path / name).write_bytes(content)
        return [ids.tolist() for ids in read_documents(tmp_path / name, tiny_tokenizer(TEMPLATE))]

    clean = read("\n".join(lines).encode())
    assert read(("\r\n" + "\r\n \r\n".join(lines) + "\r\n\r\n").encode("utf-8-sig")) == clean
    with pytest.raises(ValueError, match="line 2: it is not UTF-8"):
        read(f"{lines[0]}\ncaf\xe9".encode("latin-1"))
    with pytest.raises(ValueError, match="holds no text"):
        read(b"\xef\xbb\xbf\r\n")


def test_records_become_the_expected_tokens(tmp_path):
    tokenizer = tiny_tokenizer(TEMPLATE)
    (tmp_path / "a.jsonl").write_text('{"text": "a\u2028b"}\n' + LINES[-1], encoding="utf-8")
    texts = [tokenizer.decode(ids) for ids in read_documents(tmp_path / "a.jsonl", tokenizer)]
    assert texts == ["a<unk>b</s>", "[user]Hi</s>[assistant]Hello there</s>"]


@pytest.mark.parametrize("splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)])
@pytest.mark.parametrize("run", ["", "a" * 333])
def test_a_long_text_is_read_in_pieces_with_the_tokens_of_the_whole(splitter, run, tmp_path, monkeypatch):
    text = "\n".join(f" Line {number}: na\xefve  aaaa \U0001f600 {number**3}" for number in range(60)) + run
    core = Tokenizer(BPE())
    core.pre_tokenizer = splitter
    trainer = BpeTrainer(vocab_size=90, special_tokens=["<s>", "</s>"], max_token_length=5)
    core.train_from_iterator([text], trainer)
    core.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    monkeypatch.setattr(data, "_PIECE", 101)
    monkeypatch.setattr(data, "_MARGIN", 30)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert read_documents(tmp_path / "a.txt", tokenizer)[0].tolist() == tokenizer(text).input_ids
    assert (data._in_pieces(text, tokenizer) is None) == bool(run)


@pytest.mark.parametrize("tokens", [2, 4, 5, 7, 8])
def test_every_token_is_a_target_once(tokens):
    batch = collate(list(windows([torch.arange(tokens)], 4)))
    targets = batch["labels"][:, 1:]
    assert targets[targets >= 0].tolist() == list(range(1, tokens)) and (targets[:, 0] >= 0).all()
    assert torch.equal(batch["attention_mask"].bool(), batch["labels"] >= 0)


def test_an_export_merges_into_the_base_that_was_trained_on(finetune, base, tmp_path):
    finetune()
    adapter = str(tmp_path / "out")
    expected = logits(ql.load(adapter, ql.QuantConfig(4, 32)))
    for index, source in enumerate(([str(base), "--lora", adapter], [adapter])):
        merged = tmp_path / f"merged{index}"
        assert main(["export", *source, "--output", str(merged), "--format", "dense"]) == 0
        assert_close(logits(ql.load(merged)), expected)
