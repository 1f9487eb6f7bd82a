"""Writes a few valid inputs for each fuzz target to FOLDER/TARGET/."""

import gzip
import io
import json
import struct
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)
LABELS = np.array([0, 1, 2, 1])
DIVIDER = b"|TARGETS|"
FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"


def saved(save, *arguments, **keywords):
    file = io.BytesIO()
    save(file, *arguments, **keywords)
    return file.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def netcdf():
    """CDF-1, with four records of x (three scaled int16) and y (one int32)."""

    def ints(*numbers):
        return struct.pack(f">{len(numbers)}i", *numbers)

    def name(text):
        return ints(len(text)) + text + bytes(-len(text) % 4)

    header = b"CDF\1" + ints(4, 10, 2) + name(b"n") + ints(0) + name(b"f") + ints(3, 0, 0, 11, 2)
    header += name(b"x") + ints(2, 0, 1, 12, 1) + name(b"scale_factor") + ints(5, 1, 0x3F000000)
    header += ints(3, 8, 256) + name(b"y") + ints(1, 0, 0, 0, 4, 4, 264)
    return header.ljust(256, b"\0") + b"".join(ints(0x10002, 0x30000, y) for y in LABELS)


def arrays():
    yield b"\0" + netcdf()
    labels = idx(LABELS.astype(np.uint8))
    yield b"\0" + idx(PIXELS[..., 0]) + DIVIDER + labels
    yield b"\0" + gzip.compress(idx(PIXELS), mtime=0) + DIVIDER + labels
    yield b"\0" + saved(np.save, np.asfortranarray(PIXELS)) + DIVIDER + saved(np.save, LABELS)
    yield b"\2" + saved(np.save, PIXELS[:, 0, 0].astype(">f2")) + DIVIDER + labels
    yield b"\0" + saved(np.savez, x=PIXELS[:, 0], y=np.eye(3, dtype=bool)[LABELS])
    yield b"\0" + saved(np.savez_compressed, X_train=PIXELS, Y_train=LABELS[None])
    yield b"\x20" + saved(np.savez, x=PIXELS[:, 0].astype("<i8") << 20, y=LABELS)
    yield b"\0\3" + bytes(3072)
    yield b"\0\23\143" + bytes(3072)


def csv():
    yield b"\0a,b,label\n1,2.5,cat\n-3,4e2,dog\n"
    yield b'\0\xef\xbb\xbfTitle;;\r\n;;\r\n"a";b;Class\r\n1,5;2;0\r\n# note\r\n1,234;+4;1\r\n'
    yield b"\4" + "1\t2\t\u00e9\n3\t4\tb\n".encode()
    yield b"\x16# a b c\n1,234.5  2 3\n4 5 6\n"
    yield b'\x80,a,b,target\n0,1,2,"1"\n1,3,4,cat\n'


def image():
    picture = Image.fromarray(RANDOM.integers(0, 256, (17, 20, 3), dtype=np.uint8))
    for mode in ("L", "RGB", "CMYK"):
        yield b"\x22" + saved(picture.convert(mode).save, "JPEG")
    yield b"\xff" + saved(picture.save, "JPEG", progressive=True)
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I"):
        yield b"\x47" + saved(picture.crop((0, 0, 6, 5)).convert(mode).save, "PNG")
        yield b"\x47" + saved(picture.crop((0, 0, 6, 5)).convert(mode).save, "TIFF")
    for compression in ("tiff_lzw", "packbits", "jpeg"):
        yield b"\x22" + saved(picture.convert("YCbCr").save, "TIFF", compression=compression)
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation
    for kind in ("JPEG", "PNG", "TIFF"):
        yield b"\x22" + saved(picture.save, kind, exif=exif)


def onnx():
    """The small models from make_onnx_fixture.py. The first byte picks --loss and --context."""
    choices = {"focal": 3, "signal": 1, "unet": 1, "tagger": 4}
    with tarfile.open(FIXTURES / "onnx.tar.xz") as archive:
        for member in archive:
            if member.name.endswith(".onnx") and member.size < 16_000:
                choice = choices.get(member.name.split("-")[0], 0)
                yield bytes([choice]) + archive.extractfile(member).read()


def recipe():
    yield b'[data]\r\ndata = "a\\x20b" # c\r\nMean: [0.5, 1e-1]\r\n--shuffle\r\nlr = 0.1\r\n'
    yield b"augment = flip,pad-crop:2\ncrop-size = 2x3\ndata-layout = nhwc\nchannels = 3\n"
    yield b"augment = resized-crop:0.5\nlabel-column = a, b\ndecimal = comma\nlabel-offset = -1\n"
    yield "time-limit = 1:30:00\nhidden = (5,6)\nsample-shape = 1x2x3\n".encode("utf-8-sig")
    yield b"data = Make*:x, Makefile+b ,src\n"
    yield b"time-limit = 10m\nsynthetic-samples = 1e5\nhidden = 3,4\n"


def description_in(path):
    content = path.read_bytes()
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["lockstep"])


def node_alone(whole, graph, node):
    """A description with only this node. Its inputs are parameters, and its results metrics."""
    rows, tensors = graph["rows"][0], []

    def rewritten(value):
        if isinstance(value, list):
            return [rewritten(item) for item in value]
        if not isinstance(value, dict) or "float" in value:
            return value
        if "rows" in value:
            return value["rows"][0] * rows + value["rows"][1]
        if "dtype" in value:
            return value | {"shape": rewritten(value["shape"])}
        kind = {"dtype": "float32", "shape": []}
        if "node" in value:
            kind = graph["nodes"][value["node"][0]]["out"][value["node"][1]]
        for key, first_axes in (("field", [rows]), ("tensor", [])):
            for entry in whole[key + "s"]:
                if entry["name"] == value.get(key):
                    kind = {"dtype": entry["dtype"], "shape": first_axes + entry["shape"]}
        name = str(len(tensors))
        tensors.append({"name": name, "role": "parameter", "crc32": 0} | rewritten(kind))
        return {"tensor": name}

    alone = {"op": node["op"], "args": rewritten(node["args"]), "out": rewritten(node["out"])}
    results = [[str(k), {"node": [0, k]}] for k, kind in enumerate(node["out"]) if kind]
    step = {"mode": "train", "rows": [1, 2], "nodes": [alone], "metrics": results}
    return {
        "format": 1,
        "torch": "",
        "grain": 2,
        "fields": [{"name": "x", "dtype": "float32", "shape": []}],
        "tensors": tensors,
        "graphs": [step | {"loss": [["loss", {"seed": "seed"}]]}],
    }


def captured(paths=None):
    seen = set()
    for path in paths or sorted(Path(__file__).parents[1].glob("fixtures/captured/*.lockstep")):
        whole = description_in(path)
        yield b"\1" + path.read_bytes()
        yield b"\0" + json.dumps(whole).encode()
        for graph in whole["graphs"]:
            for node in graph["nodes"]:
                if node["op"] not in seen:
                    seen.add(node["op"])
                    yield b"\0" + json.dumps(node_alone(whole, graph, node)).encode()


def protobuf_field(number, content):
    """Of the length-delimited kind, and shorter than 128 bytes."""
    return bytes([number << 3 | 2, len(content)]) + content


def sentencepiece_model(model_type):
    """A ModelProto. Its type is 1 for unigram and 2 for BPE."""
    normal, unknown, control = 1, 2, 3
    pieces = [("<unk>", unknown), ("</s>", control)]
    pieces += [(text, normal) for text in ("\u2581", "a", "b", "ab", "\u2581ab")]
    model = b""
    for rank, (text, kind) in enumerate(pieces):
        score_and_kind = struct.pack("<BfBB", 0x15, -rank, 0x18, kind)
        model += protobuf_field(1, protobuf_field(1, text.encode()) + score_and_kind)
    trainer = protobuf_field(2, bytes([0x18, model_type]))
    return model + trainer + protobuf_field(3, protobuf_field(1, b"identity"))


def tokenizer():
    text = "|TEXT|ab  a's\n\u00e9\U0001f642 12<|endoftext|>".encode()
    merges = "#version: 0.2\na b\n\u0120 a\n\u0120a b\n' s\n1 2\n".encode()
    yield b"\0" + "".join(sorted(set(text.decode()))).encode() + text
    yield b"\1" + b"256" + text
    yield b"\2" + b"300|TEXT|[1, 2]\n299 0"
    for choice in (b"\3", b"\5"):
        yield choice + merges + text
    yield b"\4" + sentencepiece_model(1) + text
    yield b"\5" + sentencepiece_model(2) + text


def weights():
    header = (
        b'{"__metadata__":{"a":"b"},"w":{"dtype":"F16","shape":[2,1],"data_offsets":[0,4]},'
        b'"n":{"dtype":"I64","shape":[],"data_offsets":[4,12]}}'
    )
    yield struct.pack("<Q", len(header)) + header + bytes(12)
    yield b"lockstep archive (HDF5)\nbytes: 520\n".ljust(520, b"\0")


if __name__ == "__main__":
    for target in (arrays, captured, csv, image, onnx, recipe, tokenizer, weights):
        folder = Path(sys.argv[1]) / target.__name__
        folder.mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target()):
            (folder / f"seed-{number}").write_bytes(seed)
