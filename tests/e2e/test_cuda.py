"""The CUDA back end, run through its test double. None of this is a run on a GPU."""

import json

import h5py
import numpy as np
import pytest
from runner import BUILD, Lockstep, checkpoints, metrics

PROGRAM = BUILD / "lockstep-double"
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="built without the CUDA headers")

THREE_GPUS = {"CUDA_DOUBLE_GPUS": "0,1,2", "OPENBLAS_NUM_THREADS": "1"}

# An epoch is three steps. The last has one short grain, so all ranks but one are idle in it.
DATA = {"data": "synthetic", "synthetic_samples": 42, "synthetic_shape": "1x12x12"}
COMMON = {**DATA, "batch": 20, "grain": 3, "dropout": 0.25, "momentum": 0.9, "lr": 0.01}
# Both have more parameters than one bucket holds.
MLP = {**COMMON, "model": "mlp", "hidden": "40,600,450", "weight_decay": 0.01}
CNN = {**COMMON, "model": "cnn", "hidden": "500", "clip_norm": 2}
TINY = {**COMMON, "model": "mlp", "hidden": "8", "steps": 2}
both_models = pytest.mark.parametrize("recipe", [MLP, CNN], ids=["mlp", "cnn"])


@pytest.fixture(scope="module")
def gpu():
    return Lockstep(PROGRAM, THREE_GPUS)


def with_rank_in(assignment, *words, **options):
    """Runs with one more variable, in which $RANK is each rank's number."""
    script = f'RANK=${{OMPI_COMM_WORLD_RANK:-0}}; {assignment} exec "$0" "$@"'
    return Lockstep("sh", THREE_GPUS)("-c", script, PROGRAM, *words, **options)


def weights(checkpoint):
    with h5py.File(checkpoint) as file:
        return {name: np.asarray(array, np.float64) for name, array in file["model"].items()}


def assert_same_change(start, got, expected):
    for name, target in expected.items():
        change = np.linalg.norm(target - start[name])
        assert change > 0, name
        assert np.linalg.norm(got[name] - target) <= 1e-4 * change, name


@both_models
def test_every_layout_and_a_resume_give_one_state_and_one_log(gpu, tmp_path, recipe):
    recipe = {**recipe, "steps": 5, "val_data": "synthetic", "log_every": 1}
    layouts = [
        {"np": 1, "micro_batch": 3},
        {"np": 2},
        {"np": 3, "micro_batch": 6},
        {"np": 3, "transport": "mpi", "env": {"CUDA_DOUBLE_GPUS": "0"}},
    ]
    runs = [tmp_path / str(number) for number in range(len(layouts) + 1)]
    hashes = set()
    for seed, layout in enumerate(layouts):
        env = {"CUDA_DOUBLE_SEED": str(seed), **layout.pop("env", {})}
        hashes.add(gpu.train(runs[seed], env=env, **layout, **recipe))
    gpu.train(runs[-1], np=3, stop_at_step=2, **recipe)
    hashes.add(gpu.train(runs[-1], np=2, **recipe))
    assert len(hashes) == 1
    assert {line["kind"] for line in metrics(runs[0])} == {"train", "val"}
    assert all(metrics(run) == metrics(runs[0]) for run in runs)


@both_models
def test_five_steps_agree_with_the_cpu_and_checkpoints_move_both_ways(gpu, tmp_path, recipe):
    def train(name, device, **more):
        gpu.train(tmp_path / name, device=device, **{**recipe, "steps": 5, **more})
        return weights(checkpoints(tmp_path / name)[-1])

    # No step changes a weight at this rate, and the statistics start at 0 and 1.
    start = train("start", "cpu", steps=1, lr=1e-30)
    for name in start:
        if "running" in name or "tracked" in name:
            start[name] = float(name.endswith("var"))
    expected = train("cpu", "cpu")
    assert_same_change(start, train("gpu", "cuda"), expected)
    for first, second in [("cpu", "cuda"), ("cuda", "cpu")]:
        train(f"{first}-{second}", first, stop_at_step=2)
        assert_same_change(start, train(f"{first}-{second}", second), expected)


def test_eval_and_predict_agree_with_the_cpu(gpu, tmp_path):
    run = tmp_path / "run"
    gpu.train(run, device="cpu", steps=2, **CNN)
    results, outputs = {}, {}
    for device, ranks in [("cpu", 1), ("cuda", 2)]:
        results[device] = gpu.json("eval", run, data="synthetic", device=device, np=ranks)
        gpu("predict", run, data="synthetic", out=tmp_path / "out.h5", device=device, np=ranks)
        with h5py.File(tmp_path / "out.h5") as file:
            outputs[device] = file["output"][:]
    for key in ["loss", "accuracy", "samples"]:
        assert results["cuda"][key] == pytest.approx(results["cpu"][key], rel=1e-5)
    np.testing.assert_allclose(outputs["cuda"], outputs["cpu"], atol=1e-5)


def test_tf32_is_part_of_the_recipe(gpu, tmp_path):
    exact = gpu.train(tmp_path / "fp32", **TINY)
    coarse = gpu.train(tmp_path / "tf32", precision="tf32", **TINY)
    assert coarse != exact
    assert coarse == gpu.train(tmp_path / "tf32-on-two", np=2, precision="tf32", **TINY)


def counts_per_step(folder, after, **options):
    """Rank 0's counts, averaged over the three steps that follow step `after`."""

    def count(steps):
        recipe = {**MLP, "synthetic_samples": 400, "steps": steps, **options}
        variable = f"CUDA_DOUBLE_REPORT={folder}/{steps}-$RANK.json"
        with_rank_in(variable, "train", out=folder / str(steps), **recipe)
        return json.loads((folder / f"{steps}-0.json").read_text())

    few, more = count(after), count(after + 3)
    return {name: (more[name] - few[name]) / 3 for name in few}


# The monitor samples the layers in the first eight steps, and then rarely.
@pytest.mark.parametrize("after", [3, 9], ids=["sampled", "plain"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_waits_once_allocates_nothing_and_overlaps_its_collectives(tmp_path, ranks, after):
    each_step = counts_per_step(tmp_path, after, np=ranks)
    assert each_step["host_waits"] == 1
    assert each_step["allocations"] == 0
    assert each_step["bytes_to_host"] < 2048
    # Five buckets of two collectives each, then the totals and the largest magnitudes.
    assert each_step["collectives"] == (0 if ranks == 1 else 12)
    assert (each_step["overlapped_collectives"] > 0) == (ranks > 1)


def test_a_monitored_step_waits_once_more_and_downloads_no_tensor(tmp_path):
    each_step = counts_per_step(tmp_path, 3, np=2, monitor_every=1, monitor_above="*@0")
    assert each_step["host_waits"] == 2
    assert each_step["allocations"] == 0
    assert each_step["bytes_to_host"] < 4096


# With this loss scale, fp16 skips its first steps. It rounds activations to 11 bits.
@pytest.mark.parametrize(
    ("more", "tolerance"),
    [
        ({}, {"rel": 1e-4, "abs": 1e-7}),
        ({"precision": "fp16", "loss_scale": 2**24}, {"abs": 2**-10}),
    ],
    ids=["fp32", "skipped"],
)
def test_the_monitor_logs_what_it_logs_on_the_cpu_on_any_layout(gpu, tmp_path, more, tolerance):
    recipe = {**TINY, "monitor_every": 1, "monitor_above": "fc1.*@0:0.05", **more}
    gpu.train(tmp_path / "cpu", device="cpu", **recipe)
    gpu.train(tmp_path / "one", micro_batch=6, **recipe)
    gpu.train(tmp_path / "three", np=3, **recipe)
    assert metrics(tmp_path / "one") == metrics(tmp_path / "three")
    for kind, lines in [("parameter", 8), ("activation", 4)]:
        got, expected = metrics(tmp_path / "one", kind), metrics(tmp_path / "cpu", kind)
        assert len(got) == lines
        for line, target in zip(got, expected, strict=True):
            assert line.pop("above", None) == target.pop("above", None)
            assert line == pytest.approx(target, **tolerance)
    assert (metrics(tmp_path / "one", "parameter")[0]["gnorm"] is None) == bool(more)


def test_selftest_and_bench_run(gpu):
    for ranks in [1, 2]:
        result = gpu.json("selftest", np=ranks)
        assert (result["device"], result["passed"]) == ("cuda", True)
    bench = gpu.json("bench", **TINY)
    assert bench["device"] == "cuda"
    assert "matmul" in {row["op"] for row in bench["profile"]}


def test_ranks_that_see_every_gpu_take_one_each(gpu, tmp_path):
    result = gpu("train", out=tmp_path, np=2, env={"CUDA_DOUBLE_GPUS": "0,1"}, **TINY)
    assert "cuda (a GPU was found)" in result.stdout
    ranks = [line for line in result.stdout.splitlines() if line.startswith("rank ")]
    assert ["cuda:0" in ranks[0], "cuda:1" in ranks[1]] == [True, True]
    assert "GPU" not in result.stderr


def test_ranks_that_see_one_gpu_each_take_it_with_a_warning(tmp_path):
    result = with_rank_in("CUDA_DOUBLE_GPUS=$RANK", "train", out=tmp_path, np=2, **TINY)
    assert result.stdout.count("cuda:0") == 2
    assert result.stderr.count("--gpus-per-node") == 1


def test_idle_gpus_get_a_warning(gpu, tmp_path):
    assert "this node has 3 GPUs but 1 rank" in gpu("train", out=tmp_path, **TINY).stderr


def test_nccl_is_refused_a_shared_gpu(gpu, tmp_path):
    message = gpu.refusal("train", out=tmp_path, np=3, env={"CUDA_DOUBLE_GPUS": "5,6"}, **TINY)
    assert "ranks 0 and 2 would share GPU-00000000-0000-0000-0000-000000000005" in message
    assert "--transport mpi" in message


def test_a_job_never_drops_to_the_cpu_silently(gpu, tmp_path):
    none = {"CUDA_DOUBLE_GPUS": ""}
    options = {"out": tmp_path, **TINY}
    assert "no CUDA-capable device" in gpu.refusal("train", device="cuda", env=none, **options)
    given = {**none, "SLURM_GPUS_ON_NODE": "2"}
    assert "was given GPUs" in gpu.refusal("train", env=given, **options)
    some = with_rank_in("CUDA_DOUBLE_GPUS=${RANK#1}", "train", np=2, expect=2, **options)
    assert "some ranks have a GPU, but on rank 1" in some.stderr
    assert "cpu (CUDA says: no CUDA-capable device" in gpu("train", env=none, **options).stdout


def test_a_grain_that_cannot_fit_is_refused_with_the_sizes(gpu, tmp_path):
    recipe = {**CNN, "synthetic_samples": 4000, "batch": 4000, "grain": 2000, "steps": 1}
    message = gpu.refusal("train", out=tmp_path, np=2, env={"CUDA_DOUBLE_MIB": "100"}, **recipe)
    assert "MiB for a grain), but a rank can use 93.8 MiB of GPU memory" in message
    assert "lower --grain" in message


def test_grains_without_room_for_a_graph_give_the_same_bits(tmp_path):
    def run(mib):
        report = tmp_path / f"{mib}.json"
        env = {"CUDA_DOUBLE_MIB": str(mib), "CUDA_DOUBLE_REPORT": str(report)}
        state_hash = Lockstep(PROGRAM, THREE_GPUS | env).train(tmp_path / str(mib), steps=2, **CNN)
        return state_hash, json.loads(report.read_text())["graph_launches"]

    (tight_hash, tight_graphs), (roomy_hash, roomy_graphs) = run(128), run(1024)
    assert 0 < tight_graphs < roomy_graphs
    assert tight_hash == roomy_hash


@pytest.mark.parametrize(
    ("failure", "message"), [("kernel:40", "uncorrectable ECC"), ("nccl:5", "network error")]
)
def test_an_asynchronous_error_on_one_rank_ends_the_job(tmp_path, failure, message):
    variable = f'CUDA_DOUBLE_BREAK=$([ "$RANK" = 0 ] || echo {failure})'
    result = with_rank_in(variable, "train", out=tmp_path, np=2, expect=1, **{**TINY, "steps": 9})
    assert "lockstep: rank 1 on" in result.stderr
    assert message in result.stderr
