"""Times one rank against several on this machine, and holds the estimate of `plan` against that.

Every rank has one thread. With --transport tcp they talk over the loopback interface.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench_common import (
    CORES,
    Result,
    count,
    lockstep_command,
    median_of,
    option_parser,
    print_table,
    run_json,
    speed_ratio,
)

TRANSPORTS = {"shared-memory": "vader", "tcp": "tcp"}


def estimated_step_seconds(options: argparse.Namespace, path: Path, throughput: float) -> float:
    command = [*lockstep_command(options, "plan", path), "--device", "cpu"]
    command += ["--ranks", str(options.ranks), "--throughput", str(throughput)]
    command += ["--ranks-per-node", "1", "--link-speed", str(options.link_speed)]
    return float(run_json(command)["estimate"]["step_seconds"])


def side_by_side(command: list[str], copies: int) -> Result:
    """What ranks would reach if they never talked, but went at the pace of the slowest."""
    with ThreadPoolExecutor(copies) as pool:
        speeds = [result["samples_per_s"] for result in pool.map(run_json, [command] * copies)]
    return {"samples_per_s": copies * min(speeds)}


def measure(options: argparse.Namespace, path: Path) -> dict[str, str]:
    command = [*lockstep_command(options, "bench", path), "--seconds", str(options.seconds)]
    command += ["--device", "cpu", "--threads", "1", "--profile", "false"]
    alone, together, apart = [], [], []
    for _ in range(options.rounds):
        alone.append(run_json(command))
        together.append(run_json(command, options.ranks, TRANSPORTS[options.transport]))
        apart.append(side_by_side(command, options.ranks))
    row = {
        "Recipe": path.stem,
        f"{options.ranks} ranks against 1": speed_ratio(together, alone),
        "Unconnected copies": speed_ratio(apart, alone).replace("**", ""),
        "Sent during backward": f"{median_of(together, 'sent_during_backward_share'):.0%}",
        "Under way, ms": f"{1e3 * median_of(together, 'exchange_seconds'):.1f}",
        "Exposed, ms": f"{1e3 * median_of(together, 'communication_seconds'):.1f}",
        "Step, ms": f"{1e3 * median_of(together, 'step_seconds'):.1f}",
    }
    if options.link_speed:
        estimate = estimated_step_seconds(options, path, median_of(alone, "samples_per_s"))
        row["Estimated step, ms"] = f"{1e3 * estimate:.1f}"
    return row


def main() -> None:
    parser = option_parser(__doc__, ["resnet20", "gpt"])
    parser.add_argument("--ranks", type=count, default=CORES)
    parser.add_argument("--transport", choices=TRANSPORTS, default="shared-memory")
    parser.add_argument("--link-speed", type=float, help="Gbit/s out of each rank, for `plan`")
    options = parser.parse_args()
    if options.ranks < 2:
        parser.error("--ranks must be 2 or more")
    print_table([measure(options, path) for path in options.recipes])


if __name__ == "__main__":
    main()
