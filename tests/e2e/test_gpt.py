"""gpt as people run it. tests/data/text/text_test.cpp has the readers and the tokenizers."""

import csv
import json
import math

import numpy as np
import pytest
from files import read_hdf5, write_safetensors
from layouts import check_one_result
from runner import BUILD, ROOT, Lockstep, checkpoints, metrics
from text_fixture import ABOUT, FIXTURE, TOLERANCE, check_first_step, under

GPT = ABOUT["gpt"]
TINY = {"model": "gpt", "layers": 2, "heads": 2, "width": 16, "context": 12, "batch": 7, "grain": 2}


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt")
    (folder / "text.txt").write_text(GPT["text"], encoding="utf-8")
    weights = write_safetensors(folder / "start.safetensors", under("gpt/weights/"))
    return TINY | {"data": folder / "text.txt", "init_from": weights}


@pytest.fixture(scope="module")
def run(lockstep, recipe):
    folder = recipe["data"].parent / "run"
    lockstep.train(folder, **recipe, steps=0)
    return folder


def outputs(lockstep, run, out, **options):
    lockstep("predict", run, out=out, **options)
    return [json.loads(line)["output"] for line in out.read_bytes().splitlines()]


def test_loss_and_gradients_match_pytorch(lockstep, tmp_path, recipe):
    line = check_first_step(lockstep, tmp_path, recipe)
    assert line["ppl"] == pytest.approx(math.exp(GPT["loss"]), rel=TOLERANCE)


def test_logits_and_evaluation_match_pytorch(lockstep, tmp_path, recipe, run):
    lockstep("predict", run, data=recipe["data"], out=tmp_path / "logits.h5")
    expected = FIXTURE["gpt/logits"]
    logits = read_hdf5(tmp_path / "logits.h5", "output").reshape(-1, expected.shape[1])
    np.testing.assert_allclose(logits[: len(expected)], expected, atol=TOLERANCE)
    result = lockstep.json("eval", run, data=recipe["data"])
    assert result["samples"] == len(GPT["text"]) - 1
    assert result["loss"] == pytest.approx(GPT["loss"], rel=TOLERANCE)


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_k": 1}])
def test_greedy_text_matches_pytorch_past_the_context(lockstep, run, greedy):
    written = lockstep("predict", run, prompt=GPT["prompt"], max_tokens=20, **greedy).stdout
    assert written == GPT["greedy"] + "\n"


@pytest.mark.skipif(not (BUILD / "lockstep-double").exists(), reason="built without CUDA headers")
def test_the_cuda_back_end_agrees_on_its_test_double(tmp_path, recipe, run):
    gpu = Lockstep(BUILD / "lockstep-double", {"CUDA_DOUBLE_GPUS": "0"})
    check_first_step(gpu, tmp_path, recipe | {"device": "cuda"})
    written = gpu("predict", run, prompt=GPT["prompt"], max_tokens=20, top_k=1, device="cuda")
    assert written.stdout == GPT["greedy"] + "\n"


def test_tokens_are_drawn_by_the_models_probabilities(lockstep, tmp_path, run):
    draws = 2000
    (tmp_path / "prompts.txt").write_text("the \n" * draws)
    options = {"data": tmp_path / "prompts.txt", "max_tokens": 1, "temperature": 2, "top_k": 5}
    drawn = [text[-1] for text in outputs(lockstep, run, tmp_path / "out.jsonl", **options)]
    logits = FIXTURE["gpt/logits"][3]
    weights = np.exp(logits / 2) * (logits >= np.sort(logits)[-5])
    expected = draws * weights / weights.sum()
    counts = np.array([drawn.count(character) for character in sorted(set(GPT["text"]))])
    assert np.all(np.abs(counts - expected) <= 4 * np.sqrt(expected))


def test_samples_follow_the_seed_and_not_the_layout(lockstep, tmp_path, run):
    prompts = ["the", "", "the", "the café on the hill has a cat"]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    options = {"data": tmp_path / "prompts.txt", "out": tmp_path / "out.jsonl", "max_tokens": 30}
    options["truncate"] = True
    texts = outputs(lockstep, run, threads=1, **options)
    assert [text[:-30] for text in texts] == prompts
    assert texts[0] != texts[2]
    assert outputs(lockstep, run, np=3, threads=2, **options) == texts
    assert outputs(lockstep, run, seed=1, **options) != texts


def test_any_bytes_reach_json_and_csv_as_text(lockstep, tmp_path, recipe):
    lockstep.train(tmp_path / "run", **TINY, data=recipe["data"], tokens="bytes", steps=0)
    prompt = '=1+1,"é"'
    (text,) = outputs(lockstep, tmp_path / "run", tmp_path / "out.jsonl", prompt=prompt)
    assert text.startswith(prompt)
    assert "\ufffd" in text
    lockstep("predict", tmp_path / "run", prompt=prompt, out=tmp_path / "out.csv")
    lines = (tmp_path / "out.csv").read_bytes().decode().replace("\0", "").splitlines(keepends=True)
    assert list(csv.reader(lines))[1] == ["'" + prompt, "'" + text.replace("\0", "")]


def test_one_result_on_any_layout(lockstep, tmp_path, recipe):
    (tmp_path / "long.txt").write_text(GPT["text"] * 3, encoding="utf-8")
    options = {"data": tmp_path / "long.txt", "held_out": 0.2, "dropout": 0.1, "bias": False}
    _, log = check_one_result(
        lockstep, tmp_path, TINY | options | {"steps": 7, "optimizer": "adam"}
    )
    last = [line for line in log if line["kind"] == "val"][-1]
    length = 3 * len(GPT["text"])
    assert last["samples"] == length - int(0.8 * length) - 1
    again = lockstep.json("eval", tmp_path / "spread", data=options["data"], held_out=True)
    assert again["loss"] == last["loss"]


def test_it_learns_synthetic_tokens(lockstep, tmp_path):
    options = {"data": "synthetic", "vocabulary": 8, "optimizer": "adam", "lr": 0.01}
    lockstep.train(tmp_path, **TINY, **options, tokens="bytes", val_data="synthetic", steps=150)
    assert metrics(tmp_path, "val")[-1]["loss"] < 0.8 * math.log(8)


def test_files_of_hugging_faces_language_model_load(lockstep, tmp_path, recipe, run):
    weights = under("gpt/weights/")
    saved = {"transformer." + name: tensor for name, tensor in weights.items()}
    saved["transformer.wpe.weight"] = np.pad(weights["wpe.weight"], ((0, 5), (0, 0)))
    saved["transformer.h.0.attn.bias"] = np.ones((1, 1, 17, 17), np.float32)
    saved["transformer.h.0.attn.masked_bias"] = np.array(-1e4, np.float32)
    saved["lm_head.weight"] = weights["wte.weight"]
    options = recipe | {"init_from": write_safetensors(tmp_path / "hub.safetensors", saved)}
    expected = lockstep.json("inspect", run)["state_hash"]
    assert lockstep.train(tmp_path / "run", **options, steps=0) == expected

    write_safetensors(options["init_from"], saved | {"lm_head.weight": 2 * weights["wte.weight"]})
    assert "lm_head.weight" in lockstep.refusal("train", out=tmp_path / "untied", **options)


def test_a_run_that_starts_from_another_keeps_its_characters(lockstep, tmp_path, recipe, run):
    (tmp_path / "other.txt").write_text("a hat on a cat")
    options = recipe | {"data": tmp_path / "other.txt", "init_from": run}
    parameters = sum(tensor.size for tensor in under("gpt/weights/").values())
    assert lockstep.json("plan", **options)["parameters"] == parameters
    assert "vocabulary 17," in lockstep("bench", **options, seconds=0.05, threads=1).stdout
    lockstep.train(tmp_path / "run", **options, steps=0, np=2)
    written = lockstep("predict", tmp_path / "run", prompt=GPT["prompt"], max_tokens=20, top_k=1)
    assert written.stdout == GPT["greedy"] + "\n"


def test_a_run_on_token_numbers_is_tuned_on_text(lockstep, tmp_path, recipe):
    np.arange(258, dtype="<u2").tofile(tmp_path / "ids.bin")
    (tmp_path / "merges.txt").write_text("t h\n")
    lockstep.train(tmp_path / "ids", **TINY, data=tmp_path / "ids.bin", steps=0)
    options = recipe | {"init_from": tmp_path / "ids", "tokenizer": tmp_path / "merges.txt"}
    lockstep.train(tmp_path / "tuned", **options, steps=1)
    written = lockstep("predict", tmp_path / "tuned", prompt="the hat", max_tokens=1).stdout
    assert written.startswith("the hat")


@pytest.fixture(scope="module", params=["run", "export"])
def start(request, lockstep, run):
    if request.param == "run":
        return run
    lockstep("export", run, out=run.parent / "export.safetensors")
    return run.parent / "export.safetensors"


def test_weights_keep_their_heads(lockstep, tmp_path, recipe, start):
    message = lockstep.refusal("train", out=tmp_path, **recipe | {"init_from": start, "heads": 4})
    assert "--heads is 4" in message
    assert "give --heads 2" in message


def test_weights_keep_their_characters_among_as_many_others(lockstep, tmp_path, recipe, start):
    (tmp_path / "other.txt").write_text(GPT["text"].replace("t", "z"), encoding="utf-8")
    options = recipe | {"init_from": start, "data": tmp_path / "other.txt"}
    assert "lacks U+007A" in lockstep.refusal("train", out=tmp_path / "run", **options)


def test_a_shorter_context_takes_the_first_positions(lockstep, tmp_path, recipe, start):
    lockstep.train(tmp_path, **recipe | {"init_from": start, "context": 5}, steps=0)
    positions = read_hdf5(checkpoints(tmp_path)[-1], "model/wpe.weight")
    np.testing.assert_array_equal(positions, FIXTURE["gpt/weights/wpe.weight"][:5])


def test_a_damaged_tokenizer_in_an_export_is_refused(lockstep, tmp_path, recipe, run):
    file = tmp_path / "export.safetensors"
    lockstep("export", run, out=file)
    key = b'"lockstep.tokenizer":"'
    before, after = file.read_bytes().split(key)
    file.write_bytes(before + key + b"z" + after[1:])
    message = lockstep.refusal("train", out=tmp_path / "run", **recipe | {"init_from": file})
    assert "is damaged; export the run again" in message


def test_bytes_are_bytes_under_any_name(lockstep, tmp_path):
    hashes = set()
    for name in ("raw.bin", "raw.dat"):
        (tmp_path / name).write_bytes(bytes(range(255)))
        options = {"data": tmp_path / name, "tokens": "bytes", "steps": 1}
        hashes.add(lockstep.train(tmp_path / f"{name}.run", **TINY, **options))
    assert len(hashes) == 1


def test_sentencepiece_ends_each_line_with_the_end_token(lockstep, tmp_path):
    (tmp_path / "pieces.model").write_bytes(FIXTURE["transformer/tokenizer"].tobytes())
    (tmp_path / "lines.txt").write_text("a dog\n" * 200)
    options = {"data": tmp_path / "lines.txt", "tokenizer": tmp_path / "pieces.model"}
    lockstep.train(tmp_path / "run", **TINY, **options, optimizer="adam", lr=0.01, steps=100)
    assert lockstep("predict", tmp_path / "run", prompt="a", temperature=0).stdout == "a dog\n"


def test_vocab_json_must_number_tokens_by_gpt2s_rule(lockstep, tmp_path, recipe):
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    tokens = [chr(code) for code in (*visible, *range(0x100, 0x144))] + ["th"]
    end = "<|endoftext|>"
    (tmp_path / "merges.txt").write_text("t h\n")
    options = TINY | {"data": recipe["data"]}

    def write_vocabulary(names):
        (tmp_path / "vocab.json").write_text(json.dumps({n: i for i, n in enumerate(names)}))

    for names in (tokens, [*tokens, end], [*tokens, end, "<pad>"]):
        write_vocabulary(names)
        lockstep("plan", **options, tokenizer=tmp_path)
    for names, message in (
        ([end, *tokens], "gives '!' the number 1, but GPT-2's rule gives it 0"),
        ([*tokens, "<pad>"], f"gives '{end}' no number"),
    ):
        write_vocabulary(names)
        for path in (tmp_path, tmp_path / "merges.txt"):
            assert message in lockstep.refusal("plan", **options, tokenizer=path)


def test_another_encoding_is_named_or_refused(lockstep, tmp_path):
    text = "the cat\nкот и пёс\n" * 5
    (tmp_path / "new.txt").write_bytes(text.encode())
    (tmp_path / "old.txt").write_bytes(text.encode("koi8-r"))
    options = TINY | {"data": tmp_path / "old.txt", "steps": 1}
    message = lockstep.refusal("train", **options, out=tmp_path / "run")
    assert "old.txt, line 2" in message and "--encoding" in message
    expected = lockstep.train(tmp_path / "twin", **options | {"data": tmp_path / "new.txt"})
    assert lockstep.train(tmp_path / "run", **options, encoding="koi8-r") == expected
    texts = outputs(lockstep, tmp_path / "run", tmp_path / "o.jsonl", data=options["data"])
    assert texts[1].startswith("кот и пёс")
    assert "is UTF-8" in lockstep.refusal("eval", tmp_path / "run", data=tmp_path / "new.txt")


def test_the_cache_of_tokens_changes_no_bit(lockstep, tmp_path, recipe):
    (tmp_path / "a.txt").write_text("3 1 4 1 5 9 2 6\n" * 5)
    np.arange(17, dtype="<u4").repeat(2).tofile(tmp_path / "b.bin")
    (tmp_path / "c.txt").write_text("2 7 1 8\n" * 5)
    data = f"{tmp_path}/a.txt,{tmp_path}/b.bin,{tmp_path}/c.txt"
    options = recipe | {"data": data, "held_out": 0.2, "steps": 3}
    expected = lockstep.train(tmp_path / "whole", **options)
    lockstep.train(tmp_path / "run", **options, stop_at_step=1)
    (cached,) = (tmp_path / "run/cache").iterdir()
    written = cached.stat()
    assert lockstep.train(tmp_path / "run", **options, np=2) == expected
    assert cached.stat().st_mtime_ns == written.st_mtime_ns


def test_the_recipes_have_the_published_sizes(lockstep):
    def parameters(name, **options):
        path = ROOT / "jobs/recipes" / name
        return lockstep.json("plan", path, data="synthetic", **options)["parameters"]

    assert parameters("gpt2-124m.ini", synthetic_samples=8) == 124_439_808
    assert parameters("shakespeare.ini", vocabulary=65) == 804_096


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 3}, "--width 16 is no multiple of --heads 3"),
        ({"classes": 5}, "use --vocabulary"),
        ({"vocabulary": 5}, "--vocabulary is 5, but there are 17 tokens"),
        ({"vocabulary": 20}, "--tokenizer and --vocabulary:\n  wte.weight is 17x16"),
        ({"mean": 0.5}, "no meaning for text"),
        ({"held_out": 0.001}, "each part needs 2"),
        ({"tokens": "ids"}, "text.txt: 'the' is no token number"),
        ({"tokens": "bytes", "tokenizer": "merges.txt"}, "keep one"),
    ],
)
def test_train_refuses(lockstep, tmp_path, recipe, options, message):
    assert message in lockstep.refusal("train", out=tmp_path / "run", **recipe | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": "the zoo"}, "--prompt: the training text lacks U+007A"),
        ({"prompt": "caf\udce9"}, "--prompt is not UTF-8"),
        ({"prompt": "the cat has a hat"}, "reads at most 12; shorten it, or give --truncate"),
        ({"prompt": "a", "beam": 2}, "--beam is only for transformer"),
        ({"prompt": "a", "data": "x.txt"}, "keep one"),
    ],
)
def test_predict_refuses(lockstep, run, options, message):
    assert message in lockstep.refusal("predict", run, **options)
