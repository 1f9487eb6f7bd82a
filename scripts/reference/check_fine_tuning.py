"""Fine-tunes pretrained models for 20 steps with lockstep and with PyTorch, and compares them.

usage: check_fine_tuning.py [distilbert] [distilgpt2-lora] [resnet18]
It needs the lockstep package and binary, transformers, peft and timm, and downloads the models.
"""

import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

import lockstep
import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS, BATCH, RATE = 20, 4, 2e-5
Task = tuple[nn.Module, dict[str, Tensor]]


def sentences(model_name: str) -> dict[str, Tensor]:
    """Lines of this project's README, which differ in length."""
    from transformers import AutoTokenizer

    words = (Path(__file__).resolve().parents[2] / "README.md").read_text().split()
    texts = [" ".join(words[3 * i :][: 2 + i % 9]) for i in range(STEPS * BATCH)]
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokens = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


def distilbert() -> Task:
    from transformers import AutoModelForSequenceClassification

    name = "distilbert/distilbert-base-uncased"
    data = sentences(name)
    no_dropout = {"dropout": 0, "attention_dropout": 0, "seq_classif_dropout": 0}
    model = AutoModelForSequenceClassification.from_pretrained(name, **no_dropout)
    return model, data | {"labels": (data["attention_mask"].sum(1) > 9).long()}


def distilgpt2_lora() -> Task:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    name = "distilbert/distilgpt2"
    data = sentences(name)
    model = AutoModelForCausalLM.from_pretrained(name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    lora = LoraConfig(r=8, lora_alpha=256, fan_in_fan_out=True, task_type="CAUSAL_LM")
    labels = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)
    return get_peft_model(model, lora), data | {"labels": labels}


class Classifier(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, image: Tensor, label: Tensor) -> dict[str, Tensor]:
        logits = self.net(image)
        return {"loss": F.cross_entropy(logits, label), "logits": logits}


def resnet18() -> Task:
    import timm

    label = torch.randint(5, (STEPS * BATCH,))
    image = torch.randn(5, 3, 96, 96)[label] + torch.randn(len(label), 3, 96, 96)
    net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=5)
    return Classifier(net), {"image": image, "label": label}


def rows(data: dict[str, Tensor], step: int) -> dict[str, Tensor]:
    return {name: values[step * BATCH :][:BATCH] for name, values in data.items()}


def loss_of(model: nn.Module, batch: dict[str, Tensor]) -> Any:
    return model(**batch)["loss"]


def compare(name: str, model: nn.Module, data: dict[str, Tensor], folder: Path) -> bool:
    model.train()
    lockstep.export(model, rows(data, 0), folder / "net.lockstep")
    lockstep.pack(data, folder / "data.h5")
    # Batch norm sees one grain, so the ResNet's is the whole batch.
    options: dict[str, Any] = {"batch": BATCH, "grain": BATCH if name == "resnet18" else 3}
    options |= {"shuffle": False}
    options |= {"optimizer": "adamw", "lr": RATE, "weight_decay": 0.01, "quiet": True}
    run = lockstep.train(folder / "net.lockstep", folder / "data.h5", folder / "run", **options)
    losses = list(run.series("loss").values())

    loaded = copy.deepcopy(model)
    lockstep.load(loaded, folder / "run")
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.01)
    gaps = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(model, rows(data, step))
        loss.backward()
        optimizer.step()
        gaps.append(abs(losses[step] / loss.item() - 1))
    with torch.no_grad():
        ours, theirs = (loss_of(one.eval(), rows(data, 0)).item() for one in (loaded, model))
    print(
        f"{name}: loss {losses[0]:.4f} to {losses[-1]:.4f}, at most {max(gaps):.1e} from "
        f"PyTorch's; loaded back {ours:.6f}, and PyTorch's own {theirs:.6f}"
    )
    return bool(max(*gaps, abs(ours / theirs - 1)) < 1e-2)


def main() -> None:
    tasks = {"distilbert": distilbert, "distilgpt2-lora": distilgpt2_lora, "resnet18": resnet18}
    passed = True
    for name in sys.argv[1:] or tasks:
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            passed &= compare(name, *tasks[name](), Path(folder))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
