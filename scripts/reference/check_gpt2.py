"""Compares lockstep with Hugging Face's GPT-2: logits, tokens, greedy text, and the export.

    python scripts/reference/check_gpt2.py [--lockstep build/lockstep]

It needs torch, transformers and h5py, and downloads openai-community/gpt2 (550 MB).
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer, GPT2LMHeadModel

TOLERANCE = 1e-3
NEW_TOKENS = 16
PROMPT = "The cluster's 8 nodes didn't agree, so"
TEXT = f"{PROMPT} we summed 1,024 gradients as integers.\n\n  Größe: 3½ µs, naïve 東京 🙂 done.\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstep", default="build/lockstep")
    program = parser.parse_args().lockstep

    def lockstep(*words: object) -> None:
        subprocess.run([program, *map(str, words)], check=True, stdout=subprocess.DEVNULL)

    names = ["config.json", "merges.txt", "vocab.json", "model.safetensors"]
    hub = Path(snapshot_download("openai-community/gpt2", allow_patterns=names))
    model = GPT2LMHeadModel.from_pretrained(hub, use_kernels=False).eval()
    tokenizer = AutoTokenizer.from_pretrained(hub)
    tokens = torch.tensor([tokenizer.encode(TEXT)])
    with torch.no_grad():
        expected = model(tokens).logits[0]
        prompt = torch.tensor([tokenizer.encode(PROMPT)])
        greedy = tokenizer.decode(model.generate(prompt, max_new_tokens=NEW_TOKENS)[0])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        text = folder / "text.txt"
        text.write_text(TEXT, encoding="utf-8")
        run = folder / "run"
        recipe = ["--model", "gpt", "--init-from", hub / "model.safetensors", "--tokenizer", hub]
        lockstep("train", *recipe, "--data", text, "--batch", 1, "--steps", 0, "--out", run)
        lockstep("predict", run, "--data", text, "--out", folder / "logits.h5")
        sampling = ["--prompt", PROMPT, "--temperature", 0, "--max-tokens", NEW_TOKENS]
        lockstep("predict", run, *sampling, "--out", folder / "text.jsonl")
        lockstep("export", run, "--out", folder / "export.safetensors")

        with h5py.File(folder / "logits.h5") as file:
            logits = torch.from_numpy(file["output"][0, : len(expected)])
        written = json.loads((folder / "text.jsonl").read_text(encoding="utf-8"))["output"]
        model.transformer.load_state_dict(load_file(folder / "export.safetensors"), strict=True)
        with torch.no_grad():
            export_agrees = torch.equal(model(tokens).logits[0], expected)

    difference = (logits - expected).abs().max().item()
    print(f"largest difference of {tuple(expected.shape)} logits: {difference:.2g}")
    print(f"greedy text agrees: {written == greedy}: {written!r}")
    print(f"the export loads into GPT2Model and gives the same logits: {export_agrees}")
    return 0 if difference <= TOLERANCE and written == greedy and export_agrees else 1


if __name__ == "__main__":
    sys.exit(main())
