"""The built-in mlp and its losses in float64."""

import numpy as np
from files import read_hdf5
from runner import checkpoints


def tensors(checkpoint, group="model"):
    return {name: x.astype(np.float64) for name, x in read_hdf5(checkpoint, group).items()}


def first_weights(lockstep, out, recipe):
    lockstep.train(out, **recipe | {"steps": 0})
    return tensors(checkpoints(out)[-1])


def forward(weights, x):
    """Each layer's input, and then the output."""
    values = [x.reshape(len(x), -1).astype(np.float64)]
    layers = len(weights) // 2
    for i in range(1, layers + 1):
        y = values[-1] @ weights[f"fc{i}.weight"].T + weights[f"fc{i}.bias"]
        values.append(y if i == layers else np.maximum(y, 0))
    return values


def gradients(weights, x, loss):
    """`loss` maps the output to the loss and its gradient. Returns both for the weights."""
    *inputs, output = forward(weights, x)
    value, dy = loss(output)
    found = {}
    for i in range(len(inputs), 0, -1):
        found[f"fc{i}.weight"], found[f"fc{i}.bias"] = dy.T @ inputs[i - 1], dy.sum(0)
        dy = dy @ weights[f"fc{i}.weight"] * (inputs[i - 1] > 0)
    return value, found


def cross_entropy(targets):
    """For a row of class probabilities a sample. Their sum is the sample's weight."""

    def loss(logits):
        shifted = logits - logits.max(1, keepdims=True)
        log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        slope = np.exp(log_p) * targets.sum(1, keepdims=True) - targets
        return -(targets * log_p).sum() / targets.sum(), slope / targets.sum()

    return loss


def assert_same_change(start, got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    for name, target in expected.items():
        change = np.linalg.norm(target - start[name])
        assert change > 0 and np.linalg.norm(got[name] - target) <= tolerance * change, name
