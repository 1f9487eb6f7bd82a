"""Refuses a module that one ONNX forward pass cannot hold, before the export and after it."""

import pickle
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .wrapper import WRAPPED, Batch, Wrapper, has_padding, is_under_no_grad

# The batch sizes of the checks, which differ from the export's.
FEWER_ROWS = 2
MORE_ROWS = 5


# ---- Checks that need no export


def _refuse_hook(owner: str) -> None:
    raise ValueError(
        f"{owner} has a hook on its gradient, which ONNX cannot hold; remove the hook. Write a "
        "mask or a factor m as x * m + (x * (1 - m)).detach(), or use --clip-norm or "
        "--gradient-factor"
    )


def refuse_backward_hooks(module: nn.Module) -> None:
    """Takes the original, because a copy of a parameter has no hooks."""
    for name, parameter in module.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            _refuse_hook(name)
    for name, layer in module.named_modules():
        if layer._get_backward_pre_hooks() or any(layer._get_backward_hooks()):
            _refuse_hook(name or "the module")


class Trial(TorchFunctionMode):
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
        self.stops_gradients |= has_padding(func, kwargs) or is_under_no_grad(args, kwargs)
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


def try_forward_pass(wrapper: Wrapper, inputs: Batch) -> Trial:
    before = _registered(wrapper)
    # A plain attribute may be replaced, as weight_norm does, but not written to.
    snapshots = {name: _Snapshot(x) for name, x in (before | _plain_attributes(wrapper)).items()}
    trial = Trial(wrapper.module)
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


def _python_state(wrapper: Wrapper) -> dict[str, bytes]:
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


def check_repeatable(wrapper: Wrapper, inputs: Batch) -> None:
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


def check_eval_mode(wrapper: Wrapper, in_eval_mode: Wrapper, inputs: Batch) -> None:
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


def mixes_samples(wrapper: Wrapper, few: Batch, more: Batch) -> bool:
    """Whether a sample's results depend on the other samples, or on their number."""
    pairs = zip(_outputs(wrapper, few), _outputs(wrapper, more), strict=True)
    return any(_differ(alone, among[:FEWER_ROWS], tolerance=1e-3) for alone, among in pairs)


# ---- Checks of the exported program


def check_any_batch_size(program: torch.export.ExportedProgram) -> None:
    """Where the module's code depends on the batch size, the exporter narrows that size."""
    name = program.graph_signature.user_inputs[0]
    rows = next(node for node in program.graph.nodes if node.name == name).meta["val"].shape[0]
    sizes = None if isinstance(rows, int) else program.range_constraints.get(rows.node.expr)
    if sizes is None or sizes.lower > FEWER_ROWS or sizes.upper < 2**31:
        raise ValueError(
            "the module fixes the batch size or branches on it, as int(x.shape[0]) and a loop "
            "over the samples do; use x.shape[0] in shapes only, and compute on the whole batch"
        )


def _check_single_sample(wrapper: Wrapper, exported: nn.Module, inputs: Batch) -> None:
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


def check_program(
    wrapper: Wrapper, program: torch.export.ExportedProgram, few: Batch, more: Batch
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
