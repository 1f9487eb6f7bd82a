"""Across a network, and on many ranks."""

import gzip
import os
import tarfile

import pytest
from faults import ENDLESS, fault, logged_lines, tiny, wait_for
from hosts import NAMES, Hosts, why_hosts_cannot_start
from layouts import result
from onnx_files import OnnxFiles
from runner import ROOT, checkpoints, finish

# 150,000 parameters: several messages and buckets.
RECIPE = tiny(hidden="300,300", synthetic_shape=200, clip_norm=0.5, ema_decay=0.9, steps=8)


@pytest.fixture
def hosts(tmp_path):
    if obstacle := why_hosts_cannot_start():
        assert not os.environ.get("LOCKSTEP_REQUIRE_SLURM"), obstacle
        pytest.skip(f"no hosts of its own: {obstacle}")
    with Hosts(tmp_path) as hosts:
        yield hosts


@pytest.fixture(scope="module")
def one_process(lockstep, tmp_path_factory):
    return result(lockstep, tmp_path_factory.mktemp("one-process"), RECIPE, {})


def test_four_hosts_give_the_result_of_one_process(hosts, tmp_path, one_process):
    first = hosts("train", out=tmp_path / "run", stop_at_step=2, **RECIPE).stdout
    assert all(f"{name}: cpu" in first for name in NAMES)
    assert "a trial between these hosts took" in first
    ways = [
        {"collectives": "mpi", "stop_at_step": 4},
        {"collectives": "ring", "shard": "on", "stop_at_step": 6},
        {"collectives": "mpi", "shard": "full", "checkpoint_every": 1},
    ]
    assert result(hosts, tmp_path / "run", RECIPE, *ways) == one_process


def test_a_slow_link_changes_nothing(hosts, tmp_path, one_process):
    slow = "root tbf rate 100mbit burst 32k latency 1s"
    hosts.shell(f"tc qdisc add dev port3 {slow}; tc -n host3 qdisc add dev eth0 {slow}")
    ways = [{"stop_at_step": 4}, {"shard": "on", "checkpoint_every": 3}]
    assert result(hosts, tmp_path / "run", RECIPE, *ways) == one_process


@pytest.mark.parametrize(
    "mishap",
    [
        "ip link set port3 down",
        "ip link set port3 down; kill -KILL $(ip netns pids host3)",
    ],
    ids=["cut link", "dead host"],
)
def test_a_lost_host_is_named_and_the_others_finish_the_run(lockstep, hosts, tmp_path, mishap):
    run = tmp_path / "run"
    options = RECIPE | {"shard": "on", "checkpoint_every": 2, "hang_timeout": 3}
    job = hosts.start("train", out=run, **options | {"steps": ENDLESS})
    wait_for(lambda: checkpoints(run) or job.poll() is not None)
    hosts.shell(mishap)
    ended = finish(job, None, timeout=60)
    assert ended.returncode != 0
    assert ": rank 2 on host3 did not " in ended.stderr

    options["steps"] = logged_lines(run) + 3
    expected = result(lockstep, tmp_path / "one-process", options, {})
    assert result(hosts, run, options, {"hosts": ["host1", "host2", "host4"]}) == expected


def test_64_ranks_give_the_result_of_one_process(lockstep, tmp_path):
    recipe = RECIPE | {"synthetic_samples": 200, "batch": 140, "steps": 4}
    expected = result(lockstep, tmp_path / "one", recipe, {})
    ways = [{"np": 64, "stop_at_step": 2}, {"np": 64, "shard": "full"}]
    assert result(lockstep, tmp_path / "many", recipe, *ways) == expected


GPT = {"model": "gpt", "layers": 1, "heads": 1, "width": 8, "context": 8}


# Each of these gives a recipe, and the call that reads its input whole.
def text(folder):
    path = folder / "text.txt"
    path.write_text("To be, or not to be, that is the question.\n" * 50)
    return GPT | {"data": path}, {"call": "pread", "path": path}


def gzipped_tokens(folder):
    path = folder / "tokens.bin.gz"
    path.write_bytes(gzip.compress(bytes(range(1, 256)) * 8))
    return GPT | {"data": path, "tokens": "bytes"}, {"call": "read", "path": path}


def table(folder):
    """The codes have it parsed twice. Telling its format takes a few reads on any rank."""
    path = folder / "table.csv"
    rows = (f"{i % 7},5;00{i % 3};{['é', 'b', ''][i % 3]};{i % 2}\n" for i in range(100_000))
    path.write_text("size;code;kind;label\n" + "".join(rows), encoding="cp1252")
    recipe = {"data": path, "encoding": "cp1252", "category_columns": "code", "hidden": 3}
    return recipe, {"call": "pread", "path": path, "nth": 30}


def photos(folder):
    with tarfile.open(ROOT / "tests/fixtures/photos.tar.xz") as archive:
        archive.extractall(folder)
    recipe = {"data": folder / "photos", "image_size": 8, "hidden": 3}
    return recipe, {"call": "readdir", "path": folder / "photos*"}


def onnx_model(folder):
    recipe = OnnxFiles(folder).recipe("mlp-dynamo")
    return recipe, {"call": "pread", "path": recipe["model"]}


@pytest.mark.parametrize("case", [text, gzipped_tokens, table, photos, onnx_model])
def test_only_rank_0_reads_a_whole_input(lockstep, tmp_path, case):
    """The files are too small for rank 1 to have a share of their hashes."""
    recipe, reading = case(tmp_path)
    recipe |= {"batch": 4, "grain": 2, "steps": 2, "threads": 1}
    expected = lockstep.train(tmp_path / "one", **recipe)
    env = fault(**reading, rank=1, errno=5)
    assert lockstep.train(tmp_path / "two", np=2, env=env, **recipe) == expected
    env = fault(**reading, rank=0, errno=5)
    job = lockstep("train", out=tmp_path / "x", np=2, env=env, expect=None, **recipe)
    assert job.returncode != 0
    assert str(reading["path"]).rstrip("*") in job.stderr


def test_a_rank_that_is_slow_to_open_its_data_is_no_hang(lockstep, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,label\n" + "".join(f"{i},{i % 2}\n" for i in range(16)))
    env = fault("pread", path=path, rank=1, nth=1, seconds=6)
    lockstep("train", out=tmp_path / "run", np=2, env=env, data=path, steps=2, hang_timeout=3)
