"""Writes tests/fixtures/text.npz: what PyTorch gives in float64 for a tiny gpt and transformer.

Run it with an interpreter that has torch and sentencepiece.
"""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_text_models import Gpt, Translator

FIXTURE = Path(__file__).resolve().parents[2] / "tests/fixtures/text.npz"
SMOOTHING = 0.1
TEXT = "the café on the hill has a cat, and the cat has a hat.\nthe hat is on the hill.\n"
CONTEXT = 12
PAIRS = [
    ("a dog", "ein hund"),
    ("a cat runs", "eine katze läuft"),
    ("the dog sleeps in the house", "der hund schläft im haus"),
    ("no", "nein"),
    ("the cat sees a dog and runs in the house", "die katze sieht einen hund und läuft ins haus"),
    ("a man sees the cat", "ein mann sieht die katze"),
    ("the man sleeps", "der mann schläft"),
    ("a dog runs and a man runs", "hund und mann laufen"),
]
UNSEEN = ["the cat sleeps", "a man and a dog", "house", "the dog sees the man in the house"]
SEARCHES = [(1, 1.0), (4, 1.0), (4, 0.0)]  # beam, length penalty


def settle(model: nn.Module) -> None:
    """Moves every weight off its first value, to a number that float32 holds."""
    for weight in model.parameters():
        weight.data = (weight.data + 0.02 * torch.randn_like(weight)).float().double()


def tensors_of(model: nn.Module, prefix: str) -> dict[str, Any]:
    arrays = {}
    for name, weight in model.named_parameters():
        assert weight.grad is not None
        arrays[f"{prefix}/weights/{name}"] = weight.detach().float().numpy()
        arrays[f"{prefix}/gradients/{name}"] = weight.grad.float().numpy()
    return arrays


def gpt_case(about: dict[str, Any]) -> dict[str, Any]:
    characters = sorted(set(TEXT))
    tokens = torch.tensor([characters.index(character) for character in TEXT])
    model = Gpt(len(characters), CONTEXT, layers=2, heads=2, width=16).double()

    def logits() -> Tensor:
        return torch.cat([model(window[None])[0] for window in tokens[:-1].split(CONTEXT)])

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        functional.cross_entropy(logits(), tokens[1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    settle(model)
    loss = functional.cross_entropy(logits(), tokens[1:])
    loss.backward()

    # A full window starts again with its second half.
    written = tokens[:9].tolist()
    start = 0
    for _ in range(20):
        if len(written) - start > CONTEXT:
            start = len(written) - CONTEXT // 2
        written.append(int(model(torch.tensor([written[start:]]))[0, -1].argmax()))
    greedy = "".join(characters[token] for token in written)
    about["gpt"] = {"text": TEXT, "loss": loss.item(), "prompt": TEXT[:9], "greedy": greedy}
    return tensors_of(model, "gpt") | {"gpt/logits": logits().detach().float().numpy()}


def beam_search(
    model: Translator, source: list[int], end: int, beam: int, penalty: float
) -> list[int]:
    """Runs the whole model again for each hypothesis and token."""
    alive: list[tuple[float, list[int]]] = [(0.0, [])]
    finished: list[tuple[float, list[int]]] = []
    while alive and len(finished) < beam:
        grown = []
        for score, tokens in alive:
            logits = model(torch.tensor([[*source, end]]), torch.tensor([[end, *tokens]]))
            for token, gain in enumerate(logits[0, -1].log_softmax(0).tolist()):
                allowed = bool(tokens) if token == end else len(tokens) < 2 * len(source) + 10
                if allowed:
                    grown.append((score + gain, [*tokens, token]))
        grown.sort(key=lambda hypothesis: -hypothesis[0])
        finished += [(s / len(t) ** penalty, t[:-1]) for s, t in grown[:beam] if t[-1] == end]
        alive = [(s, t) for s, t in grown if t[-1] != end][:beam]
    return max(finished[:beam])[1]


def transformer_case(about: dict[str, Any]) -> dict[str, Any]:
    saved = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence for pair in PAIRS for sentence in pair),
        model_writer=saved,
        model_type="bpe",
        vocab_size=56,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=saved.getvalue())
    end = pieces.eos_id()
    model = Translator(pieces.vocab_size(), layers=2, heads=2, width=16, feed_forward=24).double()

    def summed_loss(pair: tuple[str, str], smoothing: float) -> Tensor:
        source, target = pieces.encode(list(pair))
        logits = model(torch.tensor([[*source, end]]), torch.tensor([[end, *target]]))[0]
        labels = torch.tensor([*target, end])
        return functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for pair in PAIRS * 25:
        summed_loss(pair, SMOOTHING).backward()
        optimizer.step()
        optimizer.zero_grad()
    settle(model)
    targets = sum(len(pieces.encode(target)) + 1 for _, target in PAIRS)
    loss, plain = (
        torch.stack([summed_loss(pair, smoothing) for pair in PAIRS]).sum() / targets
        for smoothing in (SMOOTHING, 0.0)
    )
    loss.backward()

    sources = [source for source, _ in PAIRS[:4]] + UNSEEN
    about["transformer"] = {
        "pairs": PAIRS,
        "targets": targets,
        "loss": loss.item(),
        "nll_loss": plain.item(),
        "sources": sources,
        "searches": [
            {
                "beam": beam,
                "length_penalty": penalty,
                "lines": [
                    pieces.decode(beam_search(model, pieces.encode(source), end, beam, penalty))
                    for source in sources
                ],
            }
            for beam, penalty in SEARCHES
        ],
    }
    tokenizer = np.frombuffer(saved.getvalue(), np.uint8)
    return tensors_of(model, "transformer") | {"transformer/tokenizer": tokenizer}


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    about: dict[str, Any] = {}
    arrays = gpt_case(about) | transformer_case(about)
    np.savez_compressed(
        FIXTURE, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays
    )


if __name__ == "__main__":
    main()
