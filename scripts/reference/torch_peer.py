"""Trains a recipe with PyTorch in one configuration, for benchmark.py and check.py.

It prints a line of JSON when it is ready for its first step, and another when it is warm. Then, for
each number of seconds on standard input, it trains about that long and prints its samples per
second. Batches are made beforehand and already lie on the device, so no loader slows the peer down.
"""

import argparse
import json
import math
import os
import resource
import sys
import tempfile
import time
import warnings
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch_models
import torch_text_models
import torch_unet

Recipe = dict[str, str]
Batch = tuple[torch.Tensor, torch.Tensor]
BATCHES = 4
# lockstep's, for a recipe that comes straight from its file.
DEFAULTS = {
    "precision": "fp32",
    "optimizer": "sgd",
    "momentum": "0",
    "weight-decay": "0",
    "bias": "true",
}
# As nanoGPT's users do: GPT-2's 50,257 logits would be misaligned for the tensor cores.
VOCABULARY_MULTIPLE = 64


def image_workload(recipe: Recipe, samples: int) -> tuple[torch.nn.Module, list[Batch]]:
    channels, height, width = (int(extent) for extent in recipe["synthetic-shape"].split("x"))
    shape = (channels, height, width)
    hidden = [int(size) for size in recipe.get("hidden", "").split(",") if size]
    classes = int(recipe["classes"])
    batches = [
        (torch.randn(samples, *shape), torch.randint(classes, (samples,))) for _ in range(BATCHES)
    ]
    return torch_models.build(recipe["model"], shape, hidden, classes), batches


def text_workload(recipe: Recipe, samples: int) -> tuple[torch.nn.Module, list[Batch]]:
    sizes = {key: int(recipe[key]) for key in ("vocabulary", "context", "layers", "heads", "width")}
    windows = torch.randint(sizes["vocabulary"], (BATCHES, samples, sizes["context"] + 1))
    batches = [(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()) for tokens in windows]
    sizes["vocabulary"] += -sizes["vocabulary"] % VOCABULARY_MULTIPLE
    return torch_text_models.Gpt(**sizes, bias=recipe["bias"] == "true"), batches


def volume_workload(_: Recipe, samples: int) -> tuple[torch.nn.Module, list[Batch]]:
    return torch_unet.UNet3d(), [torch_unet.volumes(samples) for _ in range(BATCHES)]


def make_optimizer(recipe: Recipe, model: torch.nn.Module) -> torch.optim.Optimizer:
    common = {
        "lr": float(recipe["lr"]),
        "weight_decay": float(recipe["weight-decay"]),
        "fused": True,
    }
    if recipe["optimizer"] == "sgd":
        return torch.optim.SGD(model.parameters(), momentum=float(recipe["momentum"]), **common)
    if recipe["optimizer"] == "adamw":
        return torch.optim.AdamW(model.parameters(), **common)
    sys.exit(f"the peer has sgd and adamw, not {recipe['optimizer']}")


class Trainer:
    def __init__(self, options: argparse.Namespace):
        self.device = options.device
        if options.recipe["precision"] not in ("fp32", "bf16"):
            sys.exit(f"the peer has fp32 and bf16, not {options.recipe['precision']}")
        self.in_bf16 = options.recipe["precision"] == "bf16"
        self.samples = int(options.recipe["batch"])
        self.has_volumes = options.recipe["model"].endswith("unet3d.lockstep")
        flat_workload = text_workload if options.recipe["model"] == "gpt" else image_workload
        workload = volume_workload if self.has_volumes else flat_workload
        model, batches = workload(options.recipe, self.samples // options.ranks)
        order = torch.channels_last_3d if self.has_volumes else torch.channels_last
        order = order if options.channels_last else torch.preserve_format
        self.model = model.to(self.device, memory_format=order)
        self.batches = [
            (x.to(self.device, memory_format=order), targets.to(self.device))
            for x, targets in batches
        ]
        if options.ranks > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(
                self.model, broadcast_buffers=False, gradient_as_bucket_view=True
            )
        self.optimizer = make_optimizer(options.recipe, self.model)
        # Compiling the loss with the model lets the softmax fuse.
        self.loss = torch.compile(self.eager_loss) if options.compile else self.eager_loss
        self.step_seconds = math.inf

    def eager_loss(self, x: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        if self.has_volumes:
            return torch.nn.functional.cross_entropy(self.model(x), targets)
        return torch.nn.functional.cross_entropy(self.model(x).flatten(0, -2), targets.flatten())

    def run(self, steps: int) -> None:
        start = time.perf_counter()
        for step in range(steps):
            x, targets = self.batches[step % BATCHES]
            self.optimizer.zero_grad()
            with torch.autocast(self.device, torch.bfloat16) if self.in_bf16 else nullcontext():
                loss = self.loss(x, targets)
            loss.backward()
            self.optimizer.step()
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.step_seconds = (time.perf_counter() - start) / steps

    def run_for(self, seconds: float) -> None:
        self.run(int(of_first_rank(max(round(seconds / self.step_seconds), 1))))


def of_first_rank(number: float) -> float:
    shared = torch.tensor([float(number)])
    if dist.is_initialized():
        dist.broadcast(shared, 0)
    return float(shared)


def serve(rank: int, options: argparse.Namespace, meeting_file: str) -> None:
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # as in lockstep
    if options.ranks > 1:
        dist.init_process_group(
            "gloo", f"file://{meeting_file}", rank=rank, world_size=options.ranks
        )
    trainer = Trainer(options)

    def say(**facts: object) -> None:
        torch.cuda.empty_cache()  # other programs use the GPU while this one sleeps
        if rank == 0:
            print(json.dumps(facts), flush=True)

    say(version=torch.__version__)
    # The first step creates kernels, and in the second DDP sorts its buckets.
    trainer.run(1)
    trainer.run_for(0.1)
    if of_first_rank(trainer.step_seconds) < 1:
        trainer.run_for(0.1)  # now with a true time for a step
    say(warm=True)
    # multiprocessing replaces sys.stdin, but leaves its descriptor.
    with open(0, closefd=False) as requests:
        while seconds := of_first_rank(float(requests.readline() or 0) if rank == 0 else 0):
            if trainer.step_seconds < seconds / 10 or options.device == "cuda":
                trainer.run_for(seconds / 10)  # the threads and the caches have gone cold
            trainer.run_for(seconds)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 * options.ranks
            say(samples_per_s=trainer.samples / trainer.step_seconds, peak_memory_bytes=peak)
    if options.ranks > 1:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recipe",
        type=lambda text: DEFAULTS | json.loads(text),
        help="as in `lockstep inspect --json`",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--compile", action="store_true", help="with torch.compile")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "`broadcast_buffers`")  # older releases lack its successor
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if options.ranks == 1:
        serve(0, options, "")
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments = (options, f"{folder}/meeting")
        torch.multiprocessing.start_processes(serve, arguments, options.ranks, start_method="fork")


if __name__ == "__main__":
    main()
