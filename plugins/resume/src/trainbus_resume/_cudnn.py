"""The random state that cuDNN keeps for the dropout inside `nn.RNN`, `nn.LSTM` and `nn.GRU`.

torch seeds it from the GPU's generator, at its first use after that generator was set. It has no
accessor, but it is an argument of each call of cuDNN.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainbus.engine import RandomStreams

_dropping = weakref.WeakSet[nn.Module]()


def keep_dropout_of(model: nn.Module) -> None:
    """Make that state a part of the GPU's stream, for as long as an RNN of `model` may use it."""
    _dropping.update(m for m in model.modules() if isinstance(m, nn.RNNBase) and m.dropout)
    RandomStreams.on_devices["cuda"] = _Stream


class _Stream:
    """Its state is the generator's bytes, and then cuDNN's unless they are yet to be seeded."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def getstate(self) -> Tensor:
        state = torch.cuda.get_rng_state(self._device)
        if not _dropping or (hidden := _dropout_state(self._device)) is None:
            return state
        if state.equal(torch.cuda.get_rng_state(self._device)):
            return torch.cat([state, hidden.cpu()])
        torch.cuda.set_rng_state(state, self._device)  # Looking has seeded it. This undoes that.
        return state

    def setstate(self, state: Tensor) -> None:
        if (state := state.cpu()).equal(self.getstate()):
            return  # This also spares an RNN outside the model a new seed.
        size = len(torch.cuda.get_rng_state(self._device))
        torch.cuda.set_rng_state(state[:size], self._device)
        if len(state) == size:
            return
        # The seeding that is now due takes a draw, so the generator starts that much earlier.
        index = torch.cuda.current_stream(self._device).device_index
        generator = torch.cuda.default_generators[index]
        offset = generator.get_offset()
        _dropout_state(self._device)
        generator.set_offset(2 * offset - generator.get_offset())
        hidden = _dropout_state(self._device)
        if hidden is not None and len(hidden) == len(state) - size:  # Other GPUs have other sizes.
            with torch.inference_mode():
                hidden.copy_(state[size:])


class _ReachedError(Exception):
    """cuDNN was about to be called."""


class _Listening(TorchDispatchMode):
    found: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._cudnn_rnn.default:  # noqa: SLF001
            self.found = args[-1]
            raise _ReachedError
        return func(*args, **kwargs or {})


def _dropout_state(device: torch.device) -> Tensor | None:
    """Return cuDNN's own tensor, by a call that stops just short of using it."""
    listening = _Listening()  # type: ignore[no-untyped-call]
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cuda", enabled=False):
        rnn, row = _smallest_rnn(device), torch.zeros(1, 1, device=device)
        with contextlib.suppress(_ReachedError), listening:
            if torch.backends.cudnn.is_acceptable(row):
                rnn.forward(row)
    return listening.found


@functools.cache
def _smallest_rnn(device: torch.device) -> nn.RNN:
    return nn.RNN(1, 1, num_layers=2, dropout=0.5, device="meta").to_empty(device=device)
