"""--init-from with other programs' weights, --replace-head and --freeze."""

import json
import shutil
import zipfile

import numpy as np
import pytest
from files import read_hdf5, write_safetensors
from layouts import check_one_result
from runner import checkpoints
from text_fixture import under
from vision_fixture import CASES, weights_of

RESNET = CASES["resnet18"]["options"] | {
    "data": "synthetic",
    "synthetic_shape": "3x16x16",
    "classes": 5,
    "batch": 4,
    "steps": 0,
}
WEIGHTS = weights_of("resnet18")
FLOATS = {name for name in WEIGHTS if not name.endswith("num_batches_tracked")}


@pytest.fixture
def pretrained(tmp_path):
    return write_safetensors(tmp_path / "pretrained.safetensors", WEIGHTS)


def changed_tensors(run):
    now = read_hdf5(checkpoints(run)[-1], "model")
    return {name for name in FLOATS if now[name].tobytes() != WEIGHTS[name].tobytes()}


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "_orig_mod.module."])
def test_weights_load_by_name_in_any_order(lockstep, tmp_path, prefix):
    tensors = {prefix + name: WEIGHTS[name] for name in sorted(FLOATS, reverse=True)}
    file = write_safetensors(tmp_path / "weights", tensors)
    lockstep.train(tmp_path / "run", init_from=file, **RESNET)
    assert changed_tensors(tmp_path / "run") == set()


def test_a_head_of_another_size_is_replaced_only_on_request(lockstep, tmp_path, pretrained):
    recipe = RESNET | {"classes": 3}
    message = lockstep.refusal("train", out=tmp_path / "run", init_from=pretrained, **recipe)
    assert "add --replace-head" in message
    assert "fc.weight is 5x128, but the model's is 3x128" in message

    lockstep.train(tmp_path / "run", init_from=pretrained, replace_head=True, **recipe)
    assert changed_tensors(tmp_path / "run") == {"fc.weight", "fc.bias"}
    lockstep.train(tmp_path / "seeded", **recipe)
    heads = [read_hdf5(checkpoints(tmp_path / r)[-1], "model/fc.weight") for r in ("run", "seeded")]
    np.testing.assert_array_equal(*heads)


def test_a_file_without_a_head_loads_with_a_new_one(lockstep, tmp_path):
    body = {name: tensor for name, tensor in WEIGHTS.items() if not name.startswith("fc.")}
    file = write_safetensors(tmp_path / "body.safetensors", body)
    lockstep.train(tmp_path / "run", init_from=file, replace_head=True, **RESNET)
    assert changed_tensors(tmp_path / "run") == {"fc.weight", "fc.bias"}


def test_the_pinned_hash_ignores_the_new_head(lockstep, tmp_path, pretrained):
    first = lockstep.train(tmp_path / "a", init_from=pretrained, replace_head=True, **RESNET)
    recipe = tmp_path / "a/recipe.ini"
    assert lockstep.train(tmp_path / "b", recipe) == first
    assert lockstep.train(tmp_path / "c", recipe, seed=1) != first
    write_safetensors(pretrained, WEIGHTS | {"bn1.bias": WEIGHTS["bn1.bias"] + 1})
    assert "no longer holds the weights" in lockstep.refusal("train", recipe, out=tmp_path / "d")


@pytest.mark.parametrize("replace_head", [False, True])
def test_every_other_mismatch_is_listed(lockstep, tmp_path, replace_head):
    tensors = WEIGHTS | {
        "conv1.weight": WEIGHTS["conv1.weight"][:, :1],
        "layer9.bias": WEIGHTS["fc.bias"],
        "bn1.bias": np.zeros(16, np.int64),
    }
    del tensors["layer2.0.bn1.running_var"]
    file = write_safetensors(tmp_path / "other.safetensors", tensors)
    recipe = RESNET | {"init_from": file, "replace_head": replace_head}
    message = lockstep.refusal("train", out=tmp_path / "run", **recipe)
    assert "--replace-head" not in message
    assert [line.strip() for line in message.splitlines()[1:]] == [
        "conv1.weight is 16x1x7x7, but the model's is 16x3x7x7",
        "bn1.bias holds integers",
        "layer2.0.bn1.running_var is missing",
        "layer9.bias is not in the model",
    ]


def test_a_file_of_torch_save_is_refused_with_the_way_to_convert_it(lockstep, tmp_path):
    with zipfile.ZipFile(tmp_path / "resnet18.pth", "w") as archive:
        archive.writestr("archive/data.pkl", "")
    recipe = RESNET | {"init_from": tmp_path / "resnet18.pth"}
    assert "save_file" in lockstep.refusal("train", out=tmp_path / "run", **recipe)


@pytest.mark.parametrize("option", ["init_from", "tokenizer"])
def test_a_git_lfs_pointer_is_named_as_one(lockstep, tmp_path, option):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    recipe = {"model": "gpt", "layers": 1, "width": 8, "data": "synthetic", "context": 4}
    recipe[option] = tmp_path / "pointer"
    assert "git lfs pull" in lockstep.refusal("train", out=tmp_path / "run", **recipe)


def test_a_folder_gives_its_checkpoint_or_else_its_model_safetensors(lockstep, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", WEIGHTS)
    lockstep.train(tmp_path / "run", init_from=tmp_path, **RESNET)
    assert changed_tensors(tmp_path / "run") == set()
    (tmp_path / "run/model.safetensors").write_text("")
    lockstep.train(tmp_path / "next", init_from=tmp_path / "run", **RESNET)
    assert changed_tensors(tmp_path / "next") == set()


@pytest.mark.parametrize("words", [["--init-from", "recipes/w"], ["recipes/tune.ini"]])
def test_a_run_resumes_once_its_relative_first_weights_are_gone(lockstep, tmp_path, words):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/tune.ini").write_text("init-from = w\n")
    file = write_safetensors(tmp_path / "recipes/w", WEIGHTS)
    recipe = RESNET | {"steps": 2, "cwd": tmp_path}
    expected = lockstep.train("whole", *words, **recipe)
    lockstep.train("run", *words, **recipe, stop_at_step=1)
    file.unlink()
    assert "cannot open" in lockstep.refusal("train", out="run", init_from="other", **recipe)
    assert lockstep.train("run", *words, **recipe, np=2) == expected
    assert str(file) in (tmp_path / "run/recipe.ini").read_text()


def test_options_that_the_weights_depend_on_are_inherited_unless_stated(lockstep, tmp_path):
    recipe = RESNET | {"steps": 1}
    trained = {"vq_codes": 4, "vq_norm": 1, "bn_epsilon": 0.001, "mean": 0.5, "std": 2}
    lockstep.train(tmp_path / "first", **recipe, **trained)
    file = tmp_path / "first.safetensors"
    lockstep("export", tmp_path / "first", out=file)
    expected = lockstep.train(tmp_path / "stated", **recipe, **trained, init_from=file)
    assert lockstep.train(tmp_path / "a", **recipe, init_from=file) == expected
    assert lockstep.train(tmp_path / "b", **recipe, init_from=tmp_path / "first") == expected
    other = lockstep("train", out=tmp_path / "other", **recipe, init_from=file, vq_norm=2)
    assert "--vq-norm is 2 as stated" in other.stderr


def test_a_run_from_a_config_has_one_result_and_outlives_the_folder(lockstep, tmp_path):
    hub = tmp_path / "hub"
    hub.mkdir()
    weights = write_safetensors(hub / "model.safetensors", under("gpt/weights/"))
    (tmp_path / "ids.txt").write_text(" ".join(str(i * i % 13) for i in range(99)))
    recipe = {"model": "gpt", "data": tmp_path / "ids.txt", "batch": 4, "grain": 1, "steps": 4}
    sizes = {"layers": 2, "heads": 2, "width": 16, "context": 12, "vocabulary": 17, "tokens": "ids"}
    expected = lockstep.train(tmp_path / "stated", **recipe, **sizes, init_from=weights)

    config = {"n_layer": 2, "n_head": 2, "n_embd": 16, "n_positions": 12, "vocab_size": 17}
    (hub / "config.json").write_text(json.dumps(config | {"model_type": "gpt2"}))
    recipe["init_from"] = hub
    assert check_one_result(lockstep, tmp_path, recipe)[0] == expected
    lockstep.train(tmp_path / "run", **recipe, stop_at_step=1)
    shutil.rmtree(hub)
    assert lockstep.train(tmp_path / "run", **recipe) == expected


def test_a_head_keeps_its_classes_and_inspect_shows_them(lockstep, tmp_path):
    header = [f"band{i}" for i in range(10)] + ["label"]
    random = np.random.default_rng(0)
    rows = [header] + [[*random.random(10), name] for name in ("clay", "loam", "sand") * 3]
    old, new = tmp_path / "old.csv", tmp_path / "new.csv"
    np.savetxt(old, rows, "%s", ",")
    np.savetxt(new, [row[::-1] for row in rows if row[-1] != "clay"], "%s", ",")
    lockstep.train(tmp_path / "old", data=old, hidden=3, batch=3)
    lockstep.train(tmp_path / "new", data=new, init_from=tmp_path / "old", batch=3, steps=0)
    losses = [lockstep.json("eval", tmp_path / run, data=old)["loss"] for run in ("old", "new")]
    assert losses[0] == losses[1]

    samples, labels = lockstep.json("inspect", tmp_path / "new")["schema"]
    assert [column["name"] for column in samples["columns"]] == header[:-1]
    assert labels["classes"] == ["clay", "loam", "sand"]
    text = lockstep("inspect", tmp_path / "new").stdout
    assert "10 columns ('band0', " in text
    assert "'band7', ...)" in text
    assert "3 classes ('clay', 'loam', 'sand')" in text


def test_a_frozen_new_head_gives_a_warning(lockstep, tmp_path, pretrained):
    recipe = RESNET | {"init_from": pretrained, "replace_head": True}
    done = lockstep("train", out=tmp_path / "head", freeze="fc.*", **recipe)
    assert "random values that --replace-head gives to fc.weight and fc.bias" in done.stderr
    assert lockstep("train", out=tmp_path / "stem", freeze="conv1.*", **recipe).stderr == ""


def test_frozen_layers_keep_their_weights_and_statistics(lockstep, tmp_path, pretrained):
    frozen = ("conv1.", "bn1.", "layer1.", "layer3.")
    recipe = RESNET | {"steps": 3, "optimizer": "adamw", "weight_decay": 0.1}
    patterns = ",".join(start + "*" for start in frozen)
    lockstep.train(tmp_path / "run", init_from=pretrained, freeze=patterns, **recipe)
    assert changed_tensors(tmp_path / "run") == {n for n in FLOATS if not n.startswith(frozen)}
    slots = read_hdf5(checkpoints(tmp_path / "run")[-1], "optimizer")
    assert not any(name.startswith(frozen) for name in slots)
