"""The runs that have golden hashes: shipped recipes, imported models, and the data paths.

A shipped recipe runs in a short form: three steps of two small grains on synthetic data, with
smaller images, a shorter context and fewer layers. ResNet-50 and the U-Net are narrower. The other
widths, the optimizer and the schedule are the recipe's own.
"""

import tarfile

import numpy as np
from files import write_hdf5
from onnx_files import FAMILIES, OnnxFiles
from runner import ROOT

FIXTURES = ROOT / "tests/fixtures"
STEPS = 3
SHORT = {"steps": STEPS, "batch": 4, "grain": 2, "log_every": 1, "monitor_every": 2}
ADAMW = {"optimizer": "adamw", "lr": 0.001, "weight_decay": 0.01, "clip_norm": 0.5}
PRECISIONS = ("fp32", "bf16")


def read_recipe(path):
    pairs = (line.partition("#")[0].partition("=") for line in path.read_text().splitlines())
    return {name.strip().replace("-", "_"): value.strip() for name, _, value in pairs if value}


def capped(recipe, **limits):
    return {name: min(int(recipe[name]), most) for name, most in limits.items() if name in recipe}


def short_form(recipe):
    """Nothing in it depends on files outside the repository."""
    model = recipe["model"]
    short = {"data": "synthetic", "synthetic_samples": 16}
    short |= dict.fromkeys(["epochs", "val_data", "val_every", "init_from", "held_out"])
    short |= dict.fromkeys(["best_by", "image_size"])
    short |= capped(
        recipe, layers=1, width=768, context=24, vocabulary=1009, crop_size=40, vq_codes=40
    )
    if model == "transformer":
        short |= {"batch": 96, "grain": 48}
    elif model == "bruno":
        short |= {"data": "synthetic-bytes", "synthetic_shape": "1x8x8", "synthetic_samples": 128}
        short |= {"sequence_length": 4, "dense_couplings": 2}
        short |= {"conv_blocks": 1} if "conv_filters" in recipe else {}
    elif model == "gpt":
        short.setdefault("vocabulary", 65)
    elif model.endswith(".lockstep"):
        short |= {"model": FIXTURES / model, "batch": 2, "grain": 1}
    else:
        shape = recipe.get("synthetic_shape", "1x28x28").split("x")
        short |= {"synthetic_shape": "x".join(str(min(int(extent), 48)) for extent in shape)}
        short |= {"data": "synthetic-bytes"}
        short |= {"width_multiplier": 0.5} if model == "resnet50" else {}
    if "warmup_epochs" in recipe or "warmup_steps" in recipe:
        short |= {"warmup_epochs": None, "warmup_steps": 1}
    return recipe | SHORT | short


def shipped_recipes():
    return {
        str(path.relative_to(ROOT / "jobs").with_suffix("")): short_form(read_recipe(path))
        for path in sorted((ROOT / "jobs").rglob("*.ini"))
    }


def captured_models():
    return {
        f"captured/{path.stem}": {"model": path, "data": path.with_name(f"{path.stem}-data.npz")}
        for path in sorted(FIXTURES.glob("captured/*.lockstep"))
    }


def onnx_models(folder):
    onnx = OnnxFiles(folder)
    names = [f"{family}-dynamo" for family in [*FAMILIES, "tagger"]]
    return {f"onnx/{name}": onnx.recipe(name) for name in [*names, "vit-torchscript"]}


def scrambled(count, modulus):
    """Integers that do not depend on the version of NumPy's generators."""
    return np.arange(count, dtype=np.int64) ** 2 * 7919 % 10007 % modulus


def data_paths(folder):
    with tarfile.open(FIXTURES / "photos.tar.xz") as archive:
        archive.extractall(folder)
    photos = {"model": "cnn", "hidden": 16, "data": folder / "photos", "image_size": 24}
    photos |= {"augment": "resized-crop,flip", "crop_size": 16, "mean": 0.45, "std": 0.25}

    cells = scrambled(60, 10007).reshape(20, 3)
    rows = [f"{a / 7:.17g},{b}e-3,é{c % 3},{a % 2}\n" for a, b, c in cells]
    (folder / "table.csv").write_text("a,b,kind,label\n" + "".join(rows), encoding="utf-8")
    table = {"model": "mlp", "hidden": 8, "data": folder / "table.csv", "category_columns": "kind"}

    # All values are subnormal until --std scales them up, so flushing would leave only zeros.
    x = np.ldexp(scrambled(160, 201).reshape(8, 1, 4, 5) - 100.0, -133)
    tiny = write_hdf5(folder / "tiny.h5", x=x.astype(np.float32), y=np.arange(8) % 2)
    subnormal = {"model": "mlp", "hidden": 8, "data": tiny, "std": 1e-38}
    methods = {"augment": "vflip,rot90,randaugment:12:4,jitter:0.4:0.1,erase,mixup:1,cutmix"}
    methods |= {"optimizer": "lamb", "ema_decay": 0.5, "class_weights": "balanced"}
    muon = {"hidden": "8,6", "optimizer": "muon", "sample_weights": "b", "metrics": "auc,f1"}
    return {
        "data/photos": photos,
        "data/augmented": photos | methods,
        "data/table": table,
        "data/weighted": table | muon | {"val_data": table["data"]},
        "data/subnormal": subnormal,
    }


def golden_cases(folder):
    """The options of each run, by names such as "recipes/multi30k/bf16". It fills `folder`."""
    others = captured_models() | onnx_models(folder) | data_paths(folder)
    recipes = shipped_recipes() | {name: SHORT | ADAMW | own for name, own in others.items()}
    return {
        f"{name}/{precision}": recipe | {"precision": precision}
        for name, recipe in recipes.items()
        for precision in PRECISIONS
    }
