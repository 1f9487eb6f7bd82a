"""The file's list of tensors: their names, roles and order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from .container import as_real, checksum
from .encoding import Json, type_of
from .errors import ExportError
from .graphs import Trace
from .results import EXACT_INTEGERS, is_counter, running_statistics
from .stepping import Batch


def tensor_entry(name: str, value: Tensor, role: str) -> Json:
    return {"name": name, "role": role, "crc32": checksum(value)} | type_of(as_real(value))


def _tensor_references(item: Json) -> Iterator[Json]:
    if isinstance(item, dict) and "tensor" in item:
        yield item
    elif isinstance(item, dict | list):
        for inner in item.values() if isinstance(item, dict) else item:
            yield from _tensor_references(inner)


def _saved_names(model: nn.Module) -> dict[int, list[str]]:
    """By id(), each tensor's names in the state_dict()."""
    names = defaultdict(list)
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, value in (module._parameters | module._buffers).items():
            if value is not None and name not in module._non_persistent_buffers_set:
                names[id(value)].append(f"{prefix}.{name}" if prefix else name)
    return names


def _roles(model: nn.Module, traces: Sequence[Trace], written: set[str]) -> dict[str, str]:
    """Constants are left out."""
    training = [trace for trace in traces if trace.mode == "train"]
    labels = {label for trace in training for label in trace.outputs}
    roles = dict.fromkeys(filter(is_counter, written), "counter")
    roles |= {name: "buffer" for trace in training for name in running_statistics(trace)}
    roles |= {name: "buffer" for kind, name in labels if kind == "writes"}
    for name, value in model.named_parameters():
        # A frozen tensor is stored as float32, which would round large integers.
        if name in roles or value.is_floating_point() or value.is_complex():
            roles[name] = "parameter" if ("gradients", name) in labels else "frozen"
    return roles


def describe_tensors(
    model: nn.Module, values: Batch, graphs: list[Json], traces: Sequence[Trace], written: set[str]
) -> tuple[list[Json], dict[str, Tensor]]:
    """The entries and values of the file's tensors. Renames some constants in the graphs.

    `values` has the state and all constants, and `written` what a training step writes.
    """
    own = dict(model.named_parameters()) | dict(model.named_buffers())
    saved_names, roles = _saved_names(model), _roles(model, traces, written)
    references = list(_tensor_references(graphs))
    used = [reference["tensor"] for reference in references]
    kept = [name for name, value in own.items() if id(value) in saved_names or name in roles]
    entries, tensors, renamed = [], {}, {}
    for name in dict.fromkeys(used + kept):
        value, role = values[name], roles.get(name, "constant")
        names = saved_names.get(id(own.get(name)), [])
        # The prefix keeps a non-persistent buffer out of the weights that a run exports.
        is_private = name in own and not names and role == "constant"
        renamed[name] = f"constant/{name}" if is_private else name
        entries.append(tensor_entry(renamed[name], value, role))
        if aliases := [alias for alias in names if alias != name]:
            entries[-1]["aliases"] = aliases
        tensors[renamed[name]] = value
        is_integer = not value.is_floating_point() and not value.is_complex()
        if role == "buffer" and is_integer and (value.double().abs() >= EXACT_INTEGERS).any():
            raise ExportError(
                f"the step writes the integer buffer {name}, which is exact only below 2^24, and "
                "it holds a larger value"
            )
    for reference, name in zip(references, used, strict=True):
        reference["tensor"] = renamed[name]
    return entries, tensors
