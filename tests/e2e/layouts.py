"""The layout test, for any recipe."""

from runner import metrics


def result(lockstep, out, recipe, *jobs):
    """Runs the jobs one after another in one folder. Returns the state hash and the log."""
    for layout in jobs:
        state_hash = lockstep.train(out, **recipe, **layout)
    return state_hash, metrics(out)


def check_one_result(lockstep, folder, recipe):
    """One worker against three sharded ranks that recompute, a restart, and two threads. The recipe
    names its steps."""
    expected = result(lockstep, folder / "one-worker", recipe, {"threads": 1})
    ranks = {
        "np": 3,
        "threads": 1,
        "micro_batch": recipe["grain"],
        "shard": "full",
        "recompute": "on",
    }
    jobs = [ranks | {"stop_at_step": recipe["steps"] // 2}, {"threads": 2}]
    assert result(lockstep, folder / "spread", recipe, *jobs) == expected
    return expected
