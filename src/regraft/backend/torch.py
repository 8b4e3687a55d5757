"""The PyTorch backend. Nothing is compiled, and a Dropout with no seed draws from PyTorch's own generators."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import torch

from regraft.backend.interface import Backend, Blend, LossFunction, Scope, StepFunction, StepKind, Store


class TorchBackend(Backend):
    name = "torch"
    threads_share_generator = True
    traces_steps = False
    takes_steps_per_execution = False
    sublayers_attribute = "_modules"

    def device_of(self, tensor: Any) -> str:
        return f"{tensor.device.type.replace('cuda', 'gpu')}:{tensor.device.index or 0}"

    def default_device(self) -> str:
        return self.device_of(keras.ops.zeros((0,)))

    def on_device(self, name: str) -> Scope:
        # To PyTorch "cpu:0" is not where "cpu" is, and it would move each new parameter.
        return super().on_device("cpu" if name == "cpu:0" else name)

    def tensor_of(self, variable: Any) -> Any:
        return variable.value.detach()

    def copy(self, tensor: Any) -> Any:
        return tensor.clone()

    def value_for(self, target: Any, value: Any) -> Any:
        return keras.ops.convert_to_tensor(value, target.dtype).detach().to(target.value.device, copy=True)

    def blender(self, store: Store) -> Blend:
        return _blend

    def have_same_bits(self, one: Any, other: Any) -> bool:
        if one.is_floating_point():
            one, other = (each.view(getattr(torch, f"int{8 * each.element_size()}")) for each in (one, other))
        return bool(torch.equal(one, other))

    def no_gradients(self) -> Scope:
        scope: Scope = torch.no_grad()
        return scope

    def gradients(self, loss: LossFunction, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        with torch.enable_grad():
            total, rest = loss([value.requires_grad_() for value in values])
            gradients = torch.autograd.grad(total, values, materialize_grads=True)
        return list(gradients), rest

    def compiles_steps(self, model: Any) -> bool:
        return False

    def step_function(self, model: Any, kind: StepKind, is_stock: bool, store: Store) -> StepFunction:
        of_keras = getattr(model, f"{kind}_function")

        def step(batch: Any, full_rows: int | None) -> Mapping[str, Any]:
            model.train(kind == "train")
            return dict(of_keras([self.as_tensors(batch)]))

        return step

    def as_tensors(self, batch: Any) -> Any:
        """A step or a `compute_loss` of the user's may use the methods of a tensor."""

        def tensor(part: Any) -> Any:
            is_numbers = isinstance(part, np.ndarray) and part.dtype.kind in "biufc"
            return keras.ops.convert_to_tensor(part) if is_numbers else part

        return keras.tree.map_structure(tensor, batch)

    def generators_kept(self) -> Scope:
        # PyTorch lists those of the GPUs only once CUDA or XPU is in use, so this starts neither.
        generators = [torch.default_generator, *torch.cuda.default_generators, *torch.xpu.default_generators]
        return _states_kept([*generators, _generator_of("mps:0")] if torch.backends.mps.is_available() else generators)

    @contextmanager
    def seeded(self, device: str, seed: int) -> Iterator[None]:
        generator = _generator_of(device)
        with _states_kept([generator]):
            generator.manual_seed(seed)
            yield


def _generator_of(device: str) -> Any:
    """The one from which operations on that device draw."""
    kind, _, index = device.partition(":")
    if kind == "mps":
        return _AppleGenerator()
    if kind in ("gpu", "xpu"):
        return (torch.cuda if kind == "gpu" else torch.xpu).default_generators[int(index)]
    return torch.default_generator


class _AppleGenerator:
    """PyTorch has functions for the generator of Apple's GPU, and does not hand it out."""

    def __init__(self) -> None:
        mps = torch.mps
        self.get_state, self.set_state, self.manual_seed = mps.get_rng_state, mps.set_rng_state, mps.manual_seed


@contextmanager
def _states_kept(generators: Sequence[Any]) -> Iterator[None]:
    states = [each.get_state() for each in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def _blend(sources: Sequence[Any], targets: Sequence[Any], tau: float) -> None:
    with torch.no_grad():
        for source, target in zip(sources, targets, strict=True):
            value, into = source.value if isinstance(source, keras.Variable) else source, target.value
            if tau == 1 or not into.is_floating_point():
                into.copy_(value)
            else:
                into.lerp_(value.to(into.device), tau)
