"""What the benchmarks share: their options, and running lockstep."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
CORES = len(os.sched_getaffinity(0))
MPI_ON_ONE_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
}

Result = dict[str, Any]


def recipe_file(name: str) -> Path:
    for path in (
        ROOT / f"jobs/bench/{name}.ini",
        ROOT / f"jobs/bench/large/{name}.ini",
        Path(name),
    ):
        if path.is_file():
            return path
    raise argparse.ArgumentTypeError(f"{name} is neither a file nor a recipe in jobs/bench")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return int(text)


def option_parser(description: str, recipes: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "recipes",
        nargs="*",
        type=recipe_file,
        default=[recipe_file(name) for name in recipes],
        help=f"files, or names in jobs/bench (default: {' '.join(recipes)})",
    )
    parser.add_argument("--lockstep", default=str(ROOT / "build/lockstep"))
    parser.add_argument("--seconds", type=float, default=1.5, help="of each timing")
    parser.add_argument("--rounds", type=count, default=5)
    parser.add_argument("--grain", type=count, help="instead of the recipe's")
    parser.add_argument("--batch", type=count, help="instead of the recipe's")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="instead of the recipe's")
    return parser


def exported_unet(folder: Path) -> Path:
    file = folder / "unet3d.lockstep"
    if not file.exists():
        subprocess.run([sys.executable, ROOT / "scripts/reference/torch_unet.py", file], check=True)
    return file


def lockstep_command(options: argparse.Namespace, name: str, recipe: Path) -> list[str]:
    command = [options.lockstep, name, str(recipe), "--json"]
    command += ["--grain", str(options.grain)] if options.grain else []
    command += ["--batch", str(options.batch)] if options.batch else []
    command += ["--precision", options.precision] if options.precision else []
    if recipe.stem == "unet3d":
        command += ["--model", str(exported_unet(Path(options.lockstep).parent))]
    return command


def run_json(command: list[str], ranks: int = 1, transport: str = "vader") -> Result:
    """`transport` is Open MPI's name: vader for shared memory, or tcp."""
    launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)]
    command = [*launcher, *command] if ranks > 1 else command
    env = os.environ | MPI_ON_ONE_MACHINE | {"OMPI_MCA_btl": f"self,{transport}"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return dict(json.loads(result.stdout))


def median_of(results: Iterable[Result], key: str) -> float:
    return float(statistics.median(result[key] for result in results))


def speed_ratio(these: list[Result], those: list[Result]) -> str:
    """The median over the rounds, and their range."""
    ratios = [a["samples_per_s"] / b["samples_per_s"] for a, b in zip(these, those, strict=True)]
    return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(rows: list[dict[str, str]]) -> None:
    """As Markdown."""
    print("\n| " + " | ".join(rows[0]) + " |")
    print("|---" * len(rows[0]) + "|")
    for row in rows:
        print("| " + " | ".join(row.values()) + " |")
