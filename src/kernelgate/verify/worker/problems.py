"""Gives each form of problem one interface: inputs by name, a reference and a candidate that take them."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from ...backends.base import Backend
from ...checks.oracle.observation import is_expanded, is_wide_float
from ...checks.value_checking import is_normalised
from ...harness import settings
from ...harness.blame import BadManifest
from ...harness.inputs import Inputs
from ...harness.nested import map_leaves, output_tensors
from ...harness.subject import seed_all
from ...records.case import Params
from ...shortening import join_some
from . import parameters
from .loading import import_file

Function = Callable[..., Any]

# The input that holds a model's parameters, where their gradients are checked.
_PARAMETERS = "parameters"
# A second set of given arguments is scaled by this, which keeps a value between 0 and 1 there.
_OTHER_SCALE = 0.75


class Problem(ABC):
    """A problem that has been loaded. Its reference and its candidate take the inputs as keyword arguments."""

    # For the report.
    remarks: Sequence[str] = ()

    @abstractmethod
    def make_inputs(self, device: torch.device) -> dict[str, Any]:
        """Make the inputs by name, from the seed that torch has just been given."""

    @abstractmethod
    def call_reference(self, **inputs: Any) -> Any:
        """Call the reference, and leave nothing behind that would change its next call."""

    @abstractmethod
    def load_candidate(self, with_gradients: bool) -> Function:
        """Import and return the candidate. If it has a backward pass, `with_gradients` makes the inputs need them."""

    def load_peer(self, is_compiled: bool) -> Function:
        """Return the reference as it is timed: as it stands, or through `torch.compile`."""
        return torch.compile(self.call_reference) if is_compiled else self.call_reference


class KernelBenchProblem(Problem):
    """A file with `Model`, `get_inputs` and `get_init_inputs`. Its candidates have `ModelNew`."""

    def __init__(self, backend: Backend, seed: int) -> None:
        self._backend, self._seed = backend, seed
        self._module = import_file("reference")
        self._model = self._build(self._module.Model)
        self._first_values = {name: tensor.clone() for name, tensor in parameters.list_state(self._model).items()}
        if varied := parameters.vary_constants(self._model, seed):
            self.remarks = [f"these parameters were all 0 or all 1, and got other values: {join_some(varied, 4)}"]
        self._needs_gradients = False

    def make_inputs(self, device: torch.device) -> dict[str, Any]:
        """Call `get_inputs`, and name its values as `forward` does."""

        def prepare(_: str, value: Any) -> Any:
            """Move a tensor to the device, and have it need a gradient if those are checked."""
            if not isinstance(value, torch.Tensor):
                return value
            return value.detach().to(device).requires_grad_(self._needs_gradients and is_wide_float(value))

        with device:  # drawing gigabytes on one core would take longer than the checks
            values = list(self._module.get_inputs())
        inputs = dict(zip(self._name_inputs(len(values)), map_leaves(prepare, values, ""), strict=True))
        if self._needs_gradients:
            named = self._model.named_parameters()
            inputs[_PARAMETERS] = {name: value.detach().requires_grad_(value.requires_grad) for name, value in named}
        return inputs

    def call_reference(self, **inputs: Any) -> Any:
        """Call the model on copies of its buffers, and in float64 if the inputs are."""
        state = {name: parameter.detach() for name, parameter in self._model.named_parameters()}
        state |= {name: buffer.clone() for name, buffer in self._model.named_buffers()}
        state |= inputs.pop(_PARAMETERS, {})
        if any(tensor.dtype == torch.float64 for tensor in Inputs(inputs, positional=True).tensors.values()):
            state = {name: tensor.double() if is_wide_float(tensor) else tensor for name, tensor in state.items()}
        return torch.func.functional_call(self._model, state, tuple(inputs.values()))

    def load_candidate(self, with_gradients: bool) -> Function:
        """Build `ModelNew` from the same seed as the reference, and give it the reference's parameters."""
        module = import_file("candidate")
        model = self._build(module.ModelNew)
        pairs = parameters.pair(self._first_values, parameters.list_state(model))
        parameters.copy_values(self._model, model, pairs)
        if unpaired := [name for name, _ in self._model.named_parameters() if name not in pairs]:
            self.remarks = [*self.remarks, f"the candidate has no parameter like {join_some(unpaired, 4)}"]

        def call_with_gradients(**inputs: Any) -> Any:
            """Call the candidate with the inputs' parameters in place of its own."""
            state = parameters.translate(inputs.pop(_PARAMETERS), model, pairs)
            return torch.func.functional_call(model, state, tuple(inputs.values()))

        self._needs_gradients = with_gradients and self._has_backward_pass(module, model)
        return call_with_gradients if self._needs_gradients else _without_gradients(model)

    def load_peer(self, is_compiled: bool) -> Function:
        """Return the model, called as a candidate is."""
        return _without_gradients(torch.compile(self._model) if is_compiled else self._model)

    def _build(self, model_class: Callable[..., torch.nn.Module]) -> torch.nn.Module:
        """Build a model as KernelBench does, so that two which draw alike get the same parameters."""
        seed_all(self._backend, self._seed)
        arguments = self._module.get_init_inputs()
        seed_all(self._backend, self._seed)
        return model_class(*arguments).to(self._backend.device)

    def _name_inputs(self, count: int) -> list[str]:
        """Return the names of `forward`'s first arguments, or `input0` and so on if it does not name them all."""
        arguments = inspect.signature(self._model.forward).parameters.values()
        names = [argument.name for argument in arguments if argument.kind <= argument.POSITIONAL_OR_KEYWORD]
        if len(names) < count or _PARAMETERS in names:
            return [f"input{position}" for position in range(count)]
        return names[:count]

    def _has_backward_pass(self, module: ModuleType, model: torch.nn.Module) -> bool:
        """Return whether a call of the candidate goes through a backward pass that it has written itself."""
        if not any(map(_may_define_gradients, vars(module).values())):
            return False
        inputs = Inputs(self.make_inputs(self._backend.device), positional=True)
        inputs = inputs.map_values(lambda _, tensor: tensor.requires_grad_(is_wide_float(tensor)).clone())
        outputs = [output for output in output_tensors(inputs.pass_to(model)).values() if output.requires_grad]
        return parameters.runs_own_backward(outputs)


class GpuModeProblem(Problem):
    """A file with `generate_input` and `ref_kernel`. Its candidates have `custom_kernel`."""

    def __init__(self, arguments: Params) -> None:
        self._module = import_file("reference")
        self._arguments = arguments

    def make_inputs(self, device: torch.device) -> dict[str, Any]:
        """Call `generate_input` with the case's values, and with the run's seed added to the case's."""
        signature = inspect.signature(self._module.generate_input)
        arguments = dict(self._arguments)
        if "seed" in signature.parameters:
            arguments["seed"] = arguments.get("seed", 0) + torch.initial_seed()
        try:
            signature.bind(**arguments)
        except TypeError as error:
            advice = "list its cases in a task.yml beside it, or give one with --set NAME=VALUE"
            raise BadManifest(f"generate_input cannot be called: {error}; {advice}") from None
        with settings.preserved():
            # This fills `torch.empty` with NaN, so that a buffer for the output is the same each time.
            torch.use_deterministic_algorithms(True, warn_only=True)
            data = self._module.generate_input(**arguments)
        return Inputs({"data": data}, positional=False).map_values(lambda _, tensor: tensor.detach()).values

    def call_reference(self, **inputs: Any) -> Any:
        """Call `ref_kernel`."""
        return self._module.ref_kernel(*inputs.values())

    def load_candidate(self, with_gradients: bool) -> Function:
        """Import and return `custom_kernel`. This form has no backward pass."""
        return _without_gradients(import_file("candidate").custom_kernel)


class GivenProblem(Problem):
    """A reference, a candidate and one set of arguments, as `kernelgate.testing.verify` is given them."""

    def __init__(
        self, kernel: Function, reference: Function, args: Sequence[Any], kwargs: Mapping[str, Any], seed: int
    ) -> None:
        self._kernel, self._reference = kernel, reference
        self._keywords = list(kwargs)
        self._seed = seed
        named = {f"args[{position}]": value for position, value in enumerate(args)}
        self.inputs = Inputs(named | dict(kwargs), positional=False)

    def make_inputs(self, device: torch.device) -> dict[str, Any]:
        """Return copies of the arguments. For any other seed than the first, their floats are moved and scaled."""
        inputs = self.inputs.copy()
        if torch.initial_seed() != self._seed:
            for tensor in inputs.tensors.values():
                if is_wide_float(tensor) and not is_expanded(tensor):
                    moved = tensor.detach().roll(1, 0) if tensor.ndim else tensor.detach()
                    tensor.detach().copy_(moved if is_normalised(tensor) else moved * _OTHER_SCALE)
        return inputs.values

    def call_reference(self, **inputs: Any) -> Any:
        """Call the reference."""
        return self._call(self._reference, inputs)

    def load_candidate(self, with_gradients: bool) -> Function:
        """Return the candidate. The arguments themselves say which gradients are wanted."""
        return lambda **inputs: self._call(self._kernel, inputs)

    def _call(self, function: Function, inputs: dict[str, Any]) -> Any:
        """Call a function with each input by position or by keyword, as it was given."""
        keywords = {name: inputs.pop(name) for name in self._keywords}
        return function(*inputs.values(), **keywords)


def _without_gradients(function: Function) -> Function:
    """Return a function that passes named inputs to `function` by position, under `torch.no_grad`."""

    def call(**inputs: Any) -> Any:
        """Call the function."""
        with torch.no_grad():
            return function(*inputs.values())

    return call


def _may_define_gradients(value: object) -> bool:
    """Return whether a module's global is an autograd function or a custom operator."""
    is_function = isinstance(value, type) and issubclass(value, torch.autograd.Function)
    return is_function or isinstance(value, torch.library.CustomOpDef)
