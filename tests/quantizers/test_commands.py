"""`quantlinear quantize` and `quantlinear perplexity`."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import quantlinear as ql
from quantlinear.cli import main
from quantlinear.model.assess import draw_windows
from quantlinear.model.perplexity import score
from quantlinear.model.tokens import cut_windows
from tests.models import IDS, assert_same_state, edited, logits, packed_layers, tiny_model, tiny_tokenizer

TEXT = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" + "\n" * (n % 5 == 0) for n in range(150))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("float")
    tiny_model().save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture
def run(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT)
    (tmp_path / "float").symlink_to(folder)

    def run(command, status=0):
        assert main(command.split()) == status
        return capsys.readouterr()

    return run


def figure(output, name):
    return float(re.search(rf"^{name}[a-z ]*: ([\d.]+)", output.out, re.MULTILINE)[1])


def test_quantize_reports_and_saves_a_model_that_loads(run):
    output = run("quantize float --bits 2 --calibration text.txt --output out")
    assert "14/14" in output.err
    model = ql.load("out")
    assert {str(layer.format) for layer in packed_layers(model).values()} == {"int2 g16 zero-point"}
    weights = sum(layer.in_features * layer.out_features for layer in packed_layers(model).values())
    bits = 8 * sum(layer.format.nbytes for layer in packed_layers(model).values()) / weights
    assert figure(output, "bits per weight") == pytest.approx(bits, abs=1e-3)
    assert figure(output, "size") == round(ql.explain(model).weight_bytes / 2**20, 1)
    measured = figure(run("perplexity out text.txt --reference float"), "KL")
    assert figure(output, "KL") == pytest.approx(measured, rel=0.5)


@pytest.mark.parametrize(("options", "group_size"), [("", 16), ("--group-size 32", 32)])
def test_an_override_to_two_bits_gets_small_groups_too(run, options, group_size):
    run(f"quantize float --override mlp:bits=2 {options} --calibration text.txt --windows 4 --output out")
    assert ql.load("out").model.layers[0].mlp.up_proj.format.group_size == group_size


def test_a_16_bit_model_stays_one(run):
    tiny_model(dtype=torch.bfloat16, tie_word_embeddings=True).save_pretrained("narrow")
    options = "--tokenizer float --calibration text.txt --head-bits 8 --output out"
    assert 0 < figure(run(f"quantize narrow {options}"), "KL") < 0.02
    assert torch.equal(*(ql.load(name).model.embed_tokens.weight for name in ("narrow", "out")))
    assert ql.load("out").dtype == torch.bfloat16


def test_the_seed_settles_the_model(run):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        run(f"quantize float --calibration text.txt --windows 4 --seed {seed} --output {name}")
    assert_same_state(ql.load("a"), ql.load("b"))
    assert not torch.equal(logits(ql.load("a")), logits(ql.load("c")))


def test_without_calibration_it_quantizes_as_load_does(run):
    options = (
        "--group-size 32 --override mlp:bits=8,symmetric=true --override mlp:group-size=-1 --head-bits 8"
    )
    overrides = {"mlp": {"bits": 8, "symmetric": True, "group_size": -1}}
    expected = ql.load("float", ql.QuantConfig(4, 32, overrides=overrides, head_bits=8))
    assert "KL" not in run(f"quantize float {options} --output a").out
    reported = run(f"quantize float {options} --held-out text.txt --output b")
    assert_same_state(ql.load("a"), expected)
    assert_same_state(ql.load("b"), expected)
    assert reported.out.endswith(run("perplexity b text.txt --reference float --windows 16").out)


@pytest.mark.parametrize(
    "command",
    [
        "quantize float --output out",
        "quantize float --output out --held-out text.txt",
        "generate float --prompt Hi",
        "perplexity float text.txt",
        "export float out",
        "finetune float text.txt --output out",
    ],
)
@pytest.mark.parametrize("options", ["--bits 2", "--override mlp:bits=2", "--head-bits 2"])
def test_two_bits_without_calibration_are_refused(run, tmp_path, command, options):
    assert "--calibration FILE" in run(f"{command} {options}", status=1).err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"A few words.", "", "too little calibration text: 0 tokens"),
        (TEXT[:400].encode(), "--bits 2", "256 tokens .* needs 384"),
        (b" \n", "", "holds no text"),
        (b"fine\n\xff\xfe", "", "line 2: it is not UTF-8"),
        (TEXT.encode(), "--length 200", "200 tokens, and the model's context is 128"),
        (TEXT.encode(), "--override mlp:size=3", "'size'"),
        (TEXT.encode(), "--output float", "nothing is overwritten"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_clear_line_and_leaves_nothing(run, tmp_path, content, options, message):
    (tmp_path / "text.txt").write_bytes(content)
    output = run(f"quantize float --calibration text.txt --output out {options}", status=1)
    assert re.search(message, output.err.splitlines()[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["float", "text.txt"]


def test_perplexity_and_kl_follow_their_definitions(run):
    output = run("perplexity float text.txt --bits 4 --reference float --length 100 --windows 3")
    ids = torch.tensor(tiny_tokenizer()(TEXT).input_ids[:300]).view(3, 100)
    dense, packed = tiny_model(), ql.quantize(tiny_model())
    for name, model in (("perplexity", packed), ("reference perplexity", dense)):
        assert figure(output, name) == pytest.approx(model(ids, labels=ids).loss.exp().item(), abs=0.006)
    p, q = (logits(model, ids)[:, :-1].flatten(0, 1).log_softmax(1) for model in (dense, packed))
    expected = F.kl_div(q, p, reduction="batchmean", log_target=True).item()
    assert figure(output, "KL") == pytest.approx(expected, abs=6e-5) and "297 tokens" in output.out


def test_an_adapter_is_scored_on_the_base_that_it_was_trained_on(run):
    run("finetune float text.txt --bits 3 --max-steps 1 --output tuned")
    command = "perplexity float text.txt --windows 2 --lora tuned"
    assert run(command).out == run(f"{command} --bits 3").out != run(f"{command} --bits 8").out


@pytest.mark.filterwarnings("error:2 bits")
def test_the_python_calls_warn_of_two_bits_without_calibration(folder):
    config = ql.QuantConfig(4, 16, overrides={"mlp": {"bits": 2}})
    for call in (lambda: ql.load(folder, config), lambda: ql.quantize(tiny_model(), config)):
        with pytest.warns(UserWarning, match="2 bits without calibration .* 6 layers"):
            call()
    ql.quantize(tiny_model(), config, IDS)


def test_a_file_scores_the_same_however_it_was_saved(run, tmp_path):
    (tmp_path / "windows.txt").write_bytes(f"{TEXT}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
    clean = run("perplexity float text.txt").out
    assert run("perplexity float windows.txt").out == clean
    tokens = len(tiny_tokenizer()(TEXT.rstrip()).input_ids)
    assert f"over {tokens - math.ceil(tokens / 128)} tokens" in clean
    (tmp_path / "records.jsonl").write_text(2 * (json.dumps({"text": "abc"}) + "\n"))
    assert "over 7 tokens" in run("perplexity float records.jsonl").out


def test_a_reference_with_another_vocabulary_is_refused(run):
    tiny_model(vocab_size=160).save_pretrained("other")
    assert "of 128 and the reference one of 160" in run("perplexity float text.txt --reference other", 1).err
    tiny_tokenizer().save_pretrained("other")
    with edited(Path("other/tokenizer.json")) as content:
        vocabulary = content["model"]["vocab"]
        vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    assert "number their tokens differently" in run("perplexity float text.txt --reference other", 1).err


def test_logits_that_are_not_finite_are_refused_but_ruled_out_tokens_are_not():
    window, values = torch.tensor([0, 1, 1]), torch.tensor([[0.0, 0.0, -torch.inf]] * 3)
    assert score([window], [values], [values]) == pytest.approx((2, 2.0, 2.0, 0.0))
    with pytest.raises(ValueError, match="window 1 are not finite"):
        score([window], [values * torch.nan])


def test_every_window_starts_as_the_text_does():
    def cut(ids):
        return [window.tolist() for window in cut_windows(tiny_model(), [torch.tensor(ids)], 3, 1)]

    assert cut([1, 5, 6, 7, 8, 9]) == [[1, 5, 6], [1, 7, 8], [1, 9]]
    assert cut([4, 5, 6, 7, 8, 9, 3]) == [[4, 5, 6], [7, 8, 9]]


def test_held_out_windows_are_not_calibrated_on():
    windows = torch.arange(512 * 30 + 7).split(512)
    drawn, held_out = draw_windows(windows, 64, 0, hold_out=True)
    assert (len(drawn), len(held_out)) == (26, 4)
    assert torch.equal(torch.cat(drawn + held_out).sort().values, torch.arange(512 * 30))
