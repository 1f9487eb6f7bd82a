"""transformer as people run it. tests/data/text/text_test.cpp has the cutting into grains."""

import math
import unicodedata

import pytest
from files import read_hdf5, write_safetensors
from layouts import check_one_result, result
from runner import BUILD, ROOT, Lockstep, checkpoints
from text_fixture import ABOUT, FIXTURE, TOLERANCE, check_first_step, under

CASE = ABOUT["transformer"]
SOURCES = [source for source, _ in CASE["pairs"]]
TARGETS = [target for _, target in CASE["pairs"]]
TINY = {"model": "transformer", "layers": 2, "heads": 2, "width": 16, "feed_forward": 24}
SYNTHETIC = TINY | {
    "data": "synthetic",
    "val_data": "synthetic",
    "synthetic_samples": 60,
    "grain": 32,
    "dropout": 0.1,
    "label_smoothing": 0.1,
    "optimizer": "adam",
    "lr_schedule": "inverse-sqrt",
    "warmup_steps": 2,
    "steps": 8,
}


def parallel(folder, sources, targets, end="\n", start="", last="\n"):
    for name, lines in (("a.en", sources), ("a.de", targets)):
        (folder / name).write_bytes((start + end.join(lines) + last).encode())
    return f"{folder}/a.en+{folder}/a.de"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformer")
    (folder / "pieces.model").write_bytes(FIXTURE["transformer/tokenizer"].tobytes())
    return TINY | {
        "data": parallel(folder, SOURCES, TARGETS),
        "tokenizer": folder / "pieces.model",
        "init_from": write_safetensors(folder / "start.safetensors", under("transformer/weights/")),
        "label_smoothing": 0.1,
        "batch": 480,
        "grain": 48,
    }


@pytest.fixture(scope="module")
def run(lockstep, recipe):
    folder = recipe["tokenizer"].parent / "run"
    lockstep.train(folder, **recipe, steps=0)
    return folder


def translated(lockstep, run, folder, lines, **options):
    (folder / "in.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
    lockstep("predict", run, data=folder / "in.txt", out=folder / "out.txt", **options)
    return (folder / "out.txt").read_text(encoding="utf-8").split("\n")[:-1]


def test_loss_and_gradients_match_pytorch_without_padding(lockstep, tmp_path, recipe):
    """The grains hold different counts of targets, and the loss is one mean over all of them."""
    line = check_first_step(lockstep, tmp_path, recipe)
    assert (line["wpb"], line["bsz"]) == (CASE["targets"], len(SOURCES))
    assert line["nll_loss"] == pytest.approx(CASE["nll_loss"], rel=TOLERANCE)
    assert line["loss_bits"] == pytest.approx(line["loss"] / math.log(2))
    assert line["ppl"] == pytest.approx(2 ** line["nll_loss_bits"])


@pytest.mark.parametrize("search", CASE["searches"], ids=["greedy", "beam", "no-penalty"])
def test_beam_search_matches_a_plain_one_in_pytorch(lockstep, tmp_path, run, search):
    options = {"beam": search["beam"], "length_penalty": search["length_penalty"]}
    assert translated(lockstep, run, tmp_path, CASE["sources"], **options) == search["lines"]


@pytest.mark.skipif(not (BUILD / "lockstep-double").exists(), reason="built without CUDA headers")
def test_the_cuda_back_end_agrees_on_its_test_double(tmp_path, recipe, run):
    gpu = Lockstep(BUILD / "lockstep-double", {"CUDA_DOUBLE_GPUS": "0"})
    check_first_step(gpu, tmp_path, recipe | {"device": "cuda"})
    lines = translated(gpu, run, tmp_path, CASE["sources"][:2], beam=4, device="cuda")
    assert lines == CASE["searches"][1]["lines"][:2]


def test_predict_keeps_one_line_per_input_on_any_layout(lockstep, tmp_path, run):
    lines = ["", *CASE["sources"], " \t"] * 5
    expected = ["", *CASE["searches"][1]["lines"], ""] * 5
    assert translated(lockstep, run, tmp_path, lines, beam=4, np=2, threads=2) == expected


def test_a_long_line_is_cut_only_on_request(lockstep, run):
    options = {"max_tokens": 3, "beam": 1}
    assert "warning" not in lockstep("predict", run, prompt="a dog " * 150, **options).stderr
    assert "--truncate" in lockstep.refusal("predict", run, prompt="a dog " * 600, **options)
    done = lockstep("predict", run, prompt="a dog " * 600, truncate=True, **options)
    assert "only the first 1,024 tokens" in done.stderr
    assert len(done.stdout.splitlines()) == 1


def test_long_pairs_are_left_out_only_of_training_and_on_request(lockstep, tmp_path, recipe):
    data = parallel(tmp_path, [*SOURCES, "a dog " * 150], [*TARGETS, TARGETS[0]])
    options = recipe | {"data": data, "steps": 0}
    assert "line 9 has" in lockstep.refusal("train", **options, out=tmp_path / "run")
    assert "9 pairs" in lockstep("train", **options | {"grain": 480}, out=tmp_path / "all").stdout
    log = lockstep("train", **options, context=48, out=tmp_path / "run").stdout
    assert "left out 1 pair longer than --context 48" in log
    assert "9 pairs" in lockstep("eval", tmp_path / "run", data=data).stdout


def test_one_result_on_any_layout(lockstep, tmp_path):
    check_one_result(lockstep, tmp_path, SYNTHETIC | {"batch": 160})


def test_fp16_gives_one_hash_for_ranks_accumulation_and_one_large_batch(lockstep, tmp_path):
    """The scale starts too high, so the runs also have to agree on the steps that they skip."""
    recipe = SYNTHETIC | {"precision": "fp16", "loss_scale": 2**17, "steps": 12}
    layouts = {
        "ranks": {"np": 4, "threads": 1, "micro_batch": 64},
        "accumulated": {"micro_batch": 64, "update_freq": 4},
        "large": {"micro_batch": 256},
    }
    results = [result(lockstep, tmp_path / name, recipe, job) for name, job in layouts.items()]
    assert results[0] == results[1] == results[2]
    last = [line for line in results[0][1] if line["kind"] == "train"][-1]
    assert 2**5 < last["loss_scale"] < 2**17


def test_line_ends_marks_and_blank_pairs_change_nothing(lockstep, tmp_path):
    def trained(name, *sides, **spelling):
        (tmp_path / name).mkdir()
        data = parallel(tmp_path / name, *sides, **spelling)
        done = lockstep("train", **TINY, data=data, batch=64, steps=2, out=tmp_path / name / "run")
        assert done.stderr == ""
        return done.stdout.splitlines()[-1], done.stdout

    expected, _ = trained("plain", SOURCES, TARGETS)
    assert expected.startswith("state hash")
    assert trained("windows", SOURCES, TARGETS, end="\r\n", start="\ufeff", last="")[0] == expected
    decomposed = [unicodedata.normalize("NFD", line).replace(" ", "\u00a0") for line in TARGETS]
    assert trained("decomposed", SOURCES, decomposed)[0] == expected
    state, log = trained("blanks", ["", "quiz", *SOURCES], ["jäh", " ", *TARGETS])
    assert state == expected
    assert "left out 2 pairs with a blank side" in log


def test_unequal_files_are_refused_with_both_counts(lockstep, tmp_path):
    data = parallel(tmp_path, SOURCES, TARGETS[:-1])
    message = lockstep.refusal("train", **TINY, data=data, out=tmp_path / "run")
    assert f"a.en has 8 lines, but {tmp_path}/a.de has 7" in message


def test_a_run_needs_its_tokenizers_file_no_more(lockstep, tmp_path, recipe):
    copy = tmp_path / "copy.model"
    copy.write_bytes(recipe["tokenizer"].read_bytes())
    options = recipe | {"tokenizer": copy, "steps": 2}
    expected = lockstep.train(tmp_path / "whole", **options)
    lockstep.train(tmp_path / "run", **options, stop_at_step=1)
    (cached,) = (tmp_path / "run/cache").iterdir()
    written = cached.stat().st_mtime_ns
    copy.write_text("a b\n")
    assert "is not the one" in lockstep.refusal("train", out=tmp_path / "run", **options)
    copy.unlink()
    assert lockstep.train(tmp_path / "run", **options) == expected
    assert cached.stat().st_mtime_ns == written


def test_an_export_brings_its_tokenizer_and_refuses_another(lockstep, tmp_path, recipe, run):
    lockstep("export", run, out=tmp_path / "export.safetensors")
    options = recipe | {"init_from": tmp_path / "export.safetensors", "steps": 0}
    pieces = recipe["tokenizer"].read_bytes()
    lockstep.train(tmp_path / "run", **options | {"tokenizer": None}, np=2)
    assert read_hdf5(checkpoints(tmp_path / "run")[-1], "assets/tokenizer").tobytes() == pieces

    (tmp_path / "other.model").write_bytes(pieces.replace(b"<unk>", b"<UNK>"))
    options["tokenizer"] = tmp_path / "other.model"
    assert "is not the one" in lockstep.refusal("train", out=tmp_path / "other", **options)


@pytest.mark.parametrize("word", ["word ", "語"])
def test_the_tokenizer_learns_from_very_long_lines(lockstep, tmp_path, word):
    data = parallel(tmp_path, ["a" + word * 2000] * 2, ["b" + word * 2000] * 2)
    message = lockstep.refusal("plan", **TINY, data=data, context=4)
    assert "2 longer than --context 4" in message


def test_a_pair_of_files_may_be_listed_twice(lockstep, tmp_path):
    data = parallel(tmp_path, SOURCES, TARGETS)
    log = lockstep("train", **TINY, data=f"{data},{data}", steps=0, out=tmp_path / "run").stdout
    assert f"{2 * len(SOURCES)} pairs" in log
    (tmp_path / "b.en").write_bytes((tmp_path / "a.en").read_bytes())
    message = lockstep.refusal("plan", **TINY, data=data.replace("a.en", "*.en"))
    assert "is the translation of two files" in message


def test_another_encoding_is_named_or_refused(lockstep, tmp_path):
    data = parallel(tmp_path, ["a dog", "a café"], ["pejsek", "kavárna u řeky"])
    options = TINY | {"data": data, "batch": 64, "steps": 1}
    expected = lockstep.train(tmp_path / "twin", **options)
    for name in ("a.en", "a.de"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes().decode().encode("cp1250"))
    assert "a.en, line 2 is not UTF-8" in lockstep.refusal("train", **options, out=tmp_path / "run")
    assert lockstep.train(tmp_path / "run", **options, encoding="cp1250") == expected


def test_a_batch_without_a_useful_divisor_is_refused(lockstep):
    message = lockstep.refusal("plan", model="transformer", data="synthetic", batch=2003)
    assert "a round batch such as 2048" in message


def test_the_default_grain_divides_the_batch(lockstep):
    for batch, grain in ((None, 1024), (4096, 1024), (4000, 1000), (300, 300)):
        plan = lockstep.json("plan", model="transformer", samples=10**6, batch=batch)
        assert (plan["batch"], plan["grain"]) == (batch or grain, grain)


# The batch is 1,536 tokens, and a sentence may have 256. Five ranks need two rounds for six grains.
@pytest.mark.parametrize(("ranks", "expected"), [(5, 384), (256, 256)])
def test_plan_advises_a_grain_that_the_model_takes(lockstep, ranks, expected):
    words = ("plan", ROOT / "jobs/recipes/multi30k.ini", "--data", "synthetic", "--ranks", ranks)
    advised = lockstep.json(*words, throughput=5000)["estimate"]["at_advised_grain"]["grain"]
    assert advised == expected
    assert lockstep.json(*words, grain=advised)["grain"] == advised


def test_the_published_multi30k_model_has_its_size(lockstep):
    path = ROOT / "jobs/recipes/multi30k.ini"
    options = {"data": "synthetic", "synthetic_samples": 9, "layers": 4, "vocabulary": 10000}
    # An encoder and a decoder layer of PyTorch's, at width 128 and 256 hidden values.
    expected = 4 * (132_480 + 198_784) + 10000 * 128
    assert lockstep.json("plan", path, **options)["parameters"] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch": 100}, "--batch 100 is no multiple of --grain 48"),
        ({"batch": 8}, "a.de, line 5 has"),
        ({"context": 1}, "8 longer than --context 1"),
        ({"data": __file__}, "as in --data train.en+train.de"),
        ({"tokenizer": __file__}, "neither a SentencePiece model nor"),
        ({"tokenizer": None, "vocabulary": 9}, "the text's characters alone need"),
        ({"held_out": 0.1}, "has no option --held-out"),
    ],
)
def test_train_refuses(lockstep, tmp_path, recipe, options, message):
    assert message in lockstep.refusal("train", out=tmp_path / "run", **recipe | options)


def test_first_weights_do_not_pass_their_limit_on_pairs_on(lockstep, tmp_path):
    options = SYNTHETIC | {"steps": 0, "batch": 32}
    lockstep.train(tmp_path / "old", context=9, **options)
    lockstep("export", tmp_path / "old", out=tmp_path / "old.safetensors")
    for source in ("old", "old.safetensors"):
        new = tmp_path / f"from-{source}"
        lockstep.train(new, init_from=tmp_path / source, **options)
        assert "context = 9" not in (new / "recipe.ini").read_text()
    assert "context = 9" in (tmp_path / "old/recipe.ini").read_text()
