"""Exports a PyTorch module to ONNX so that lockstep trains exactly that module.

A plain torch.onnx.export() is for inference: it folds batch norm away, renames and merges
parameters, and does not say which tensors are buffers. docs/onnx.md has the round trip.

ONNX holds one forward pass. So export() first runs the module, and refuses what one pass cannot
hold. It then exports, and compares the exported program's outputs and gradients with the module's.
"""

import contextlib
import copy
import os
import pickle
import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy
import onnx
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["accept", "export"]

Loss = Callable[[Tensor, Tensor], Tensor]
Batch = tuple[Tensor, ...]

# Protobuf ends at 2 GiB. Larger weights go into PATH.data.
MAX_BYTES_INSIDE = 1800 << 20
WRAPPED = "module."
# The exporter takes an extent of 1 for a constant. The checks use other sizes than the export.
EXPORTED_ROWS = 3
FEWER_ROWS = 2
MORE_ROWS = 5


def export(
    module: nn.Module,
    samples: Tensor | dict[str, Tensor],
    path: str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    targets: Tensor | None = None,
    opset: int = 18,
) -> None:
    """Writes `module`, with its present weights, for `lockstep train --model PATH`.

    `samples` is an example batch, of any size. For a module with several inputs it is a dict of
    forward()'s arguments, in their order, under the names that their arrays have in the data.
    `loss(module(samples), targets)` gives a loss for each sample or position; train such a file
    with `--loss output`.

    A module in eval mode is exported in training mode. In a module that is in training mode,
    layers that you put in eval mode stay so. The module itself does not change.

    Raises ValueError if lockstep would train or predict otherwise than PyTorch.
    """
    if (loss is None) != (targets is None):
        raise ValueError("give loss and example targets together")
    examples = dict(samples) if isinstance(samples, dict) else {"samples": samples}
    if targets is not None:
        examples["targets"] = targets
    batches = {
        rows: tuple(x.detach()[torch.arange(rows) % len(x)].cpu() for x in examples.values())
        for rows in (FEWER_ROWS, EXPORTED_ROWS, MORE_ROWS)
    }
    _refuse_backward_hooks(module)
    if isinstance(loss, nn.Module):
        _refuse_backward_hooks(loss)
        loss = copy.deepcopy(loss).cpu()
    traced = copy.deepcopy(module).cpu()
    if not traced.training:
        traced.train()
    roles, aliases = _roles(traced)
    state = traced.state_dict()
    wrapper = _Wrapper(traced, loss)

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        _prepare(traced)
        # A copy, because a module's own eval() may change it, as by merging LoRA weights.
        in_eval_mode = _Wrapper(copy.deepcopy(traced), loss)
        in_eval_mode.module.eval()
        trial = _try_forward_pass(wrapper, batches[FEWER_ROWS])
        _check_repeatable(wrapper, batches[FEWER_ROWS])
        _check_eval_mode(wrapper, in_eval_mode, batches[FEWER_ROWS])
        del in_eval_mode
        mixes_samples = _mixes_samples(wrapper, batches[FEWER_ROWS], batches[MORE_ROWS])
        with wrapper.rewritten(trial):
            program = _convert(wrapper, batches[EXPORTED_ROWS], list(examples), opset)
        _check_any_batch_size(program.exported_program)
        _check_program(wrapper, program.exported_program, batches[FEWER_ROWS], batches[MORE_ROWS])

    model = program.model_proto
    _restore_names(model.graph, aliases)
    _store_state(model.graph, {name: state[name] for name in roles})
    _drop_notes(model.graph)
    labels = {f"lockstep.role:{name}": role for name, role in roles.items()}
    labels |= {f"lockstep.alias:{second}": first for second, first in aliases.items()}
    if mixes_samples:
        labels["lockstep.mixes_samples"] = "true"
    onnx.helper.set_model_props(model, labels)
    _save(model, os.fspath(path), sum(state[name].nbytes for name in roles))


def accept(path: str | os.PathLike[str]) -> None:
    """Marks a file from another exporter as the model to train, whatever it was exported from."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    labels = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, labels | {"lockstep.accepted": "true"})
    partial = f"{os.fspath(path)}.partial"
    onnx.save(model, partial, format="protobuf")
    os.replace(partial, path)


# ---- The module as it is exported


class _Wrapper(nn.Module):
    def __init__(self, module: nn.Module, loss: Loss | None) -> None:
        super().__init__()
        self.module = module
        self.loss = loss
        self.rewrites: list[Callable[[], Any]] = []

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with contextlib.ExitStack() as stack:
            for rewrite in self.rewrites:
                stack.enter_context(rewrite())
            output = self.predict(*inputs)
            if self.loss is None:
                return (output,)
            losses = self.loss(output, inputs[-1])
        if losses.dim() == 0:
            raise ValueError('the loss must give a value for each sample: use reduction="none"')
        return losses, output

    def predict(self, *inputs: Tensor) -> Tensor:
        output = self.module(*(inputs if self.loss is None else inputs[:-1]))
        if not isinstance(output, Tensor):
            raise ValueError(f"the module must return one tensor, not a {type(output).__name__}")
        return output

    @contextlib.contextmanager
    def rewritten(self, trial: "_Trial") -> Iterator[None]:
        """Both rewrites slow the export, so only a module that needs one gets it."""
        if trial.stops_gradients:
            self.rewrites.append(_ExplicitDetach)
        if trial.calls_len:
            self.rewrites.append(_symbolic_len)
        yield
        self.rewrites.clear()


def _roles(module: nn.Module) -> tuple[dict[str, str], dict[str, str]]:
    """What each tensor of the state_dict is, by its first name; and the other names."""
    moving = set()
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and layer.training and layer.track_running_stats:
            if layer.momentum is None:
                raise ValueError(f"batch norm {name} needs a momentum")
            moving |= {id(layer.running_mean), id(layer.running_var)}
    roles: dict[str, str] = {}
    aliases: dict[str, str] = {}
    first_names: dict[int, str] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{name} is {tensor.dtype}; export in float32, and use --precision")
        first = first_names.setdefault(id(tensor), name)
        if first != name:
            aliases[name] = first
        elif isinstance(tensor, nn.Parameter):
            roles[name] = "parameter" if tensor.requires_grad else "frozen"
        else:
            roles[name] = "statistic" if id(tensor) in moving else "buffer"
    return roles, aliases


def _has_padding(func: Any, kwargs: dict[str, Any]) -> bool:
    return func is F.embedding and kwargs.get("padding_idx") is not None


def _is_under_no_grad(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether no_grad() or inference_mode() cuts these operands off from their gradient."""
    # An autograd.Function also runs without gradients, and with forward-mode ones off too.
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    if torch.is_grad_enabled() or is_in_function:
        return False
    return any(isinstance(x, Tensor) and x.requires_grad for x in tree_leaves((args, kwargs)))


class _ExplicitDetach(TorchFunctionMode):
    """Spells no_grad(), padding_idx and .data with detach(), which alone survives the export."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.data and len(args) == 1:
            return args[0].detach()
        result = func(*args, **kwargs)
        if _is_under_no_grad(args, kwargs):
            has_tensors = any(isinstance(x, Tensor) for x in tree_leaves(result))
            return tree_map_only(Tensor, Tensor.detach, result) if has_tensors else result
        if not _has_padding(func, kwargs):
            return result
        ids, table = args
        is_padding = (ids == kwargs["padding_idx"] % table.shape[0]).unsqueeze(-1)
        return torch.where(is_padding, result.detach(), result)


def _symbolic_len() -> Any:
    """len() must return an int, which would fix the batch size. shape[0] stays a symbol."""
    plain = len
    return mock.patch("builtins.len", lambda x: x.shape[0] if isinstance(x, Tensor) else plain(x))


def _prepare(module: nn.Module) -> None:
    for layer in module.modules():
        # The graph then holds the running statistics, and their role tells lockstep to move them.
        # eval() would also stop a dropout inside the layer.
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            layer.training = False
    # A layer that starts at zero would hide the layers around it from the checks. The file gets
    # its weights from the state_dict, which keeps the old values.
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.data = 0.02 * torch.rand_like(parameter)


# ---- Checks that need no export


def _refuse_hook(owner: str) -> None:
    raise ValueError(
        f"{owner} has a hook on its gradient, which ONNX cannot hold; remove the hook. Write a "
        "mask or a factor m as x * m + (x * (1 - m)).detach(), or use --clip-norm or "
        "--gradient-factor"
    )


def _refuse_backward_hooks(module: nn.Module) -> None:
    """Takes the original, because a copy of a parameter has no hooks."""
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            _refuse_hook(name)
    for name, layer in module.named_modules():
        if layer._get_backward_pre_hooks() or any(layer._get_backward_hooks()):
            _refuse_hook(name or "the module")


class _Trial(TorchFunctionMode):
    """Notes what the export must rewrite, and refuses arguments that the exporter would drop."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.own = {id(parameter) for parameter in module.parameters()}
        self.stops_gradients = False
        self.calls_len = False
        # Each tensor.data counts its writes apart from the tensor.
        self.data_views: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for x in (*args, *kwargs.values()):
            if isinstance(x, nn.Parameter) and x.requires_grad and id(x) not in self.own:
                raise ValueError(
                    "a parameter is used outside the module, as by the loss, and would be a "
                    "constant; compute with it in the module's forward()"
                )
        if func is F.cross_entropy and kwargs.get("label_smoothing"):
            raise ValueError(
                "ONNX has no label_smoothing; use --label-smoothing, or write it with log_softmax"
            )
        if func is F.avg_pool2d and (kwargs.get("divisor_override") or any(args[6:])):
            raise ValueError("ONNX has no divisor_override; scale the pool's result instead")
        if func is F.embedding and kwargs.get("scale_grad_by_freq"):
            raise ValueError("ONNX has no scale_grad_by_freq; leave it out")
        if func is Tensor.register_hook:
            _refuse_hook("a tensor in the forward pass")
        if func in (Tensor.detach_, torch.detach_) and args[0].requires_grad:
            raise ValueError("the exporter drops x.detach_(); write x = x.detach()")
        self.calls_len |= func is Tensor.__len__
        self.stops_gradients |= _has_padding(func, kwargs) or _is_under_no_grad(args, kwargs)
        result = func(*args, **kwargs)
        if getattr(func, "__self__", None) is Tensor.data and result is not None:
            self.data_views.append((args[0], result))
            self.stops_gradients = True
        return result


def _registered(module: nn.Module) -> dict[str, Tensor]:
    """Unlike the state_dict, with the buffers that are not persistent."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def _plain_attributes(module: nn.Module) -> dict[str, Tensor]:
    return {
        f"{prefix}.{name}": x
        for prefix, layer in module.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, Tensor) and x.layout == torch.strided
    }


class _Snapshot:
    """Detects writes to a tensor, even those that change no value yet, such as a clamp."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.version = tensor._version
        self.memory = tensor.detach()
        self.values = tensor.detach().clone()

    def is_intact(self, data_views: list[tuple[Tensor, Tensor]]) -> bool:
        now = self.tensor.detach()
        return (
            self.tensor._version == self.version
            and now.data_ptr() == self.memory.data_ptr()
            and not any(view._version for owner, view in data_views if owner is self.tensor)
            and torch.allclose(now, self.values, rtol=0, atol=0, equal_nan=True)
        )


def _try_forward_pass(wrapper: _Wrapper, inputs: Batch) -> _Trial:
    before = _registered(wrapper)
    # A plain attribute may be replaced, as weight_norm does, but not written to.
    snapshots = {name: _Snapshot(x) for name, x in (before | _plain_attributes(wrapper)).items()}
    trial = _Trial(wrapper.module)
    with trial:
        wrapper(*_copies(inputs))
    changed = [name for name, x in _registered(wrapper).items() if x is not before.get(name)]
    changed += [name for name, x in snapshots.items() if not x.is_intact(trial.data_views)]
    if changed:
        raise ValueError(
            f"the forward pass changes {changed[0].removeprefix(WRAPPED)}, but of such state "
            "lockstep moves only the running statistics of nn.BatchNorm layers; use one of those, "
            "or compute a new tensor and leave this one as it is"
        )
    return trial


def _copies(inputs: Batch) -> Batch:
    """A module may write to its input."""
    return tuple(x.clone() for x in inputs)


class _WithoutDropout(TorchDispatchMode):
    """Replaces each random mask by its mean, as lockstep does outside training."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func is aten.bernoulli_.float:
            return args[0].fill_(args[1] if args[1:] else 0.5)
        if func is aten.bernoulli.p:
            return torch.full_like(args[0], args[1])
        if func is aten.native_dropout.default:
            return args[0].clone(), torch.ones_like(args[0], dtype=torch.bool)
        if func is aten.native_dropout_backward.default:
            return args[0].clone()
        return func(*args, **(kwargs or {}))


def _outputs(function: Callable[..., Any], inputs: Batch) -> list[Tensor]:
    with _WithoutDropout():
        return [x.detach() for x in tree_leaves(function(*_copies(inputs)))]


def _size(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).norm())


def _differ(ours: Tensor, theirs: Tensor, tolerance: float = 1e-4, noise: float = 0) -> bool:
    """By more than another order of float32 operations explains."""
    if ours.shape != theirs.shape:
        return True
    return _size(ours.double() - theirs.double()) > tolerance * _size(ours) + noise


def _python_state(wrapper: _Wrapper) -> dict[str, bytes]:
    """The random generators and the modules' numbers, by the name that a message gives them."""
    kinds = (int, float, numpy.number, random.Random, numpy.random.Generator)
    state = {
        f"{prefix}.{name}".removeprefix(WRAPPED): x
        for prefix, layer in wrapper.named_modules()
        for name, x in vars(layer).items()
        if isinstance(x, (*kinds, numpy.random.RandomState))
    }
    state["Python's random generator"] = random.getstate()
    state["NumPy's random generator"] = numpy.random.get_state()
    return {name: pickle.dumps(x) for name, x in state.items()}


def _check_repeatable(wrapper: _Wrapper, inputs: Batch) -> None:
    """Follows the trial, in which the module may have filled a cache."""
    before, generator = _python_state(wrapper), torch.get_rng_state()
    first, second = _outputs(wrapper, inputs), _outputs(wrapper, inputs)
    advice = (
        "The export would keep one call's values for ever. Draw random numbers with dropout or "
        "bernoulli_(), and keep no state between calls"
    )
    for name, state in _python_state(wrapper).items():
        if state != before.get(name):
            raise ValueError(f"each forward pass changes {name}. {advice}")
    if not torch.equal(generator, torch.get_rng_state()):
        raise ValueError(
            "the forward pass draws random numbers, as torch.rand() does, but lockstep draws "
            "only those of dropout and of bernoulli_() with one probability; use one of these"
        )
    if any(_differ(a, b, tolerance=1e-6) for a, b in zip(first, second, strict=True)):
        raise ValueError(f"two forward passes on the same samples differ. {advice}")


def _check_eval_mode(wrapper: _Wrapper, in_eval_mode: _Wrapper, inputs: Batch) -> None:
    """lockstep evaluates and predicts with the training graph, less its dropout."""
    expected = _outputs(wrapper, inputs)
    generator = torch.get_rng_state()
    outputs = in_eval_mode(*_copies(inputs))
    if not torch.equal(generator, torch.get_rng_state()):
        raise ValueError(
            "the module draws random numbers in eval mode too, but lockstep's eval and predict "
            "turn dropout off; pass training=self.training to it, or dropout_p=0 in eval mode"
        )
    if any(_differ(a, b.detach()) for a, b in zip(expected, outputs, strict=True)):
        raise ValueError(
            "in eval mode the module computes something else than in training without dropout, "
            "but ONNX holds one forward pass for both. Remove the branch on self.training; use "
            "nn.Dropout for AlphaDropout, and divide a mask of bernoulli_(p) by p"
        )


def _mixes_samples(wrapper: _Wrapper, few: Batch, more: Batch) -> bool:
    """Whether a sample's results depend on the other samples, or on their number."""
    pairs = zip(_outputs(wrapper, few), _outputs(wrapper, more), strict=True)
    return any(_differ(alone, among[:FEWER_ROWS], tolerance=1e-3) for alone, among in pairs)


# ---- Checks of the exported program


def _check_any_batch_size(program: torch.export.ExportedProgram) -> None:
    """Where the module's code depends on the batch size, the exporter narrows that size."""
    name = program.graph_signature.user_inputs[0]
    rows = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[0]
    sizes = None if isinstance(rows, int) else program.range_constraints.get(rows.node.expr)
    if sizes is None or sizes.lower > FEWER_ROWS or sizes.upper < 2**31:
        raise ValueError(
            "the module fixes the batch size or branches on it, as int(x.shape[0]) and a loop "
            "over the samples do; use x.shape[0] in shapes only, and compute on the whole batch"
        )


def _check_single_sample(wrapper: _Wrapper, exported: nn.Module, inputs: Batch) -> None:
    """The exporter assumes a batch of 2 or more, but a last grain may have 1."""
    try:
        pairs = list(zip(_outputs(wrapper, inputs), _outputs(exported, inputs), strict=True))
    except (RuntimeError, ValueError, IndexError):
        return  # PyTorch has no result to keep, as after a bare squeeze()
    if any(_differ(ours.flatten(), theirs.flatten()) for ours, theirs in pairs):
        raise ValueError("the module branches on a batch size of 1, which ONNX cannot hold")


def _gradients(
    function: Callable[..., Any], inputs: Batch, parameters: Sequence[Tensor], scale: float
) -> list[Tensor]:
    with _WithoutDropout():
        output = function(*_copies(inputs))[0]
        if not output.requires_grad or not parameters:
            return [torch.zeros_like(x) for x in parameters]
        weights = scale * torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        for x in parameters:
            x.grad = None
        (output * weights).sum().backward()
    return [torch.zeros_like(x) if x.grad is None else x.grad for x in parameters]


def _check_program(
    wrapper: _Wrapper, program: torch.export.ExportedProgram, few: Batch, more: Batch
) -> None:
    exported = program.module()
    _check_single_sample(wrapper, exported, tuple(x[:1] for x in few))
    trained = {name: x for name, x in wrapper.named_parameters() if x.requires_grad}
    # The program shares the module's parameters. A backward() that clips shows at a large scale.
    parameters = list(trained.values())
    for inputs, scale in ((few, 1.0), (more, 1e4)):
        if any(map(_differ, _outputs(wrapper, inputs), _outputs(exported, inputs))):
            raise ValueError(
                f"for a batch of {len(inputs[0])} the exported program's output is not the "
                "module's; compute with tensors only, not with Python or NumPy values from them"
            )
        expected = _gradients(wrapper, inputs, parameters, scale)
        got = _gradients(exported, inputs, parameters, scale)
        # A gradient that is 0 in theory, as that of attention's key bias, is rounding noise.
        noise = 1e-6 * max(map(_size, expected), default=0)
        for name, ours, theirs in zip(trained, expected, got, strict=True):
            if _differ(ours, theirs, tolerance=5e-3, noise=noise):
                raise ValueError(
                    f"the export changes the gradient of {name.removeprefix(WRAPPED)}. ONNX holds "
                    "no custom autograd backward(), no hook and no write under no_grad(); write "
                    "it with detach(), as f(x).detach() + g(x) - g(x).detach() for the value of f "
                    "with the gradient of g"
                )


# ---- The file


def _bernoulli(like: Any, p: float = 0.5, generator: Any = None) -> Any:
    """Dropout2d and stochastic depth draw such masks. Outside training this one is its mean."""
    from onnxscript import opset18 as op

    mean = op.Expand(op.CastLike(p, like), op.Shape(like))
    return op.Dropout(mean, op.Constant(value_float=1 - p))[0]


def _convert(wrapper: _Wrapper, inputs: Batch, names: list[str], opset: int) -> Any:
    batch = torch.export.Dim("batch")
    with warnings.catch_warnings():
        # The exporter warns of training mode, which is the aim here, and of deprecations in itself.
        warnings.filterwarnings("ignore", "(?s).*training mode")
        warnings.filterwarnings("ignore", ".*The axis name: batch")
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        return torch.onnx.export(
            wrapper,
            inputs,
            input_names=names,
            output_names=["output"] if wrapper.loss is None else ["loss", "output"],
            opset_version=opset,
            dynamo=True,
            optimize=False,
            verbose=False,
            dynamic_shapes=(tuple({0: batch} for _ in inputs),),
            custom_translation_table={torch.ops.aten.bernoulli.p: _bernoulli},
        )


def _restore_names(graph: onnx.GraphProto, aliases: dict[str, str]) -> None:
    """Gives each tensor its first name in the module's own state_dict."""
    own = {x.name: x.name.removeprefix(WRAPPED) for x in graph.initializer}
    new_names = {old: aliases.get(name, name) for old, name in own.items()}
    # A parameter may have the name of another value, as "output" or "add" is.
    values = [x.name for x in graph.input] + [name for node in graph.node for name in node.output]
    new_names |= {name: f"{name}:value" for name in set(values) & set(new_names.values())}
    for node in graph.node:
        node.input[:] = [new_names.get(name, name) for name in node.input]
        node.output[:] = [new_names.get(name, name) for name in node.output]
    for value in (*graph.initializer, *graph.input, *graph.output):
        value.name = new_names.get(value.name, value.name)


def _store_state(graph: onnx.GraphProto, state: dict[str, Tensor]) -> None:
    """With the tensors that the graph does not use, so that the way back loses none."""
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name in state:
            del graph.initializer[at]
    for name, tensor in state.items():
        graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(tensor.numpy(), name))


def _drop_notes(graph: onnx.GraphProto) -> None:
    """They hold paths of this machine. Only the mark of detach() matters."""
    for node in graph.node:
        is_detach = any(
            x.key == "namespace" and "aten.detach" in x.value for x in node.metadata_props
        )
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
        if is_detach:
            node.metadata_props.add(key="namespace", value="aten.detach")
    for value in (*graph.initializer, *graph.input, *graph.output, graph):
        value.ClearField("metadata_props")
    graph.ClearField("value_info")


def _save(model: onnx.ModelProto, path: str, weight_bytes: int) -> None:
    if weight_bytes <= MAX_BYTES_INSIDE:
        onnx.save(model, path, format="protobuf")
        return
    # ONNX would append to an old file.
    if os.path.exists(path + ".data"):
        os.remove(path + ".data")
    location = os.path.basename(path) + ".data"
    onnx.save(model, path, format="protobuf", save_as_external_data=True, location=location)
