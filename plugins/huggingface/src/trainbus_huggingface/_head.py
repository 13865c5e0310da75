"""A model's own head and loss, at the labelled positions only, and in chunks.

The model's layers run once. Then they are replaced by a stub that returns some of their states, so
the model's own `forward` applies whatever follows: a scale, a soft cap, an adapter, its loss.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from trainbus.inspection import uncompiled
from trainbus.shortcuts import gap_between, on_host
from trainbus.weights import graph_nodes
from trainbus_huggingface._models import adapter_config, arguments_of, base_of
from trainbus_huggingface._tasks import IGNORED, Batch, Task, has_own_loss, task_of

_LOGITS_IN_A_CHUNK = {"cpu": 2**24, "other": 2**27}
_WORTH_PICKING = 0.9

# For each model: whether the way is exact, without and with gradients.
_EXACT: weakref.WeakKeyDictionary[nn.Module, dict[bool, bool]] = weakref.WeakKeyDictionary()


@attrs.frozen(eq=False)
class Labelled:
    """The states that predict a batch's labels."""

    model: nn.Module
    task: Task
    output: Any
    """What the layers returned. The stub returns the same kind."""
    states: Tensor
    targets: Tensor
    places: Tensor
    """Where the targets are among the task's flattened labels."""

    def loss(self, scale: Tensor | None = None) -> Tensor:
        """Return the model's own loss. `scale` is what fp16 will multiply it by."""
        if len(self.states) <= self._chunk():
            return self.tail(self.states, self.targets)["loss"]  # type: ignore[no-any-return]
        # Each chunk's gradients are taken at once, so that no logits are kept or computed twice.
        total, of_states, of_weights = torch.zeros(()), [], dict[Tensor, Tensor]()
        for states, targets in self._chunks(self.states.detach()):
            loss = self.tail(states.requires_grad_(), targets)["loss"] * (
                len(targets) / len(self.targets)
            )
            leaves = (getattr(node, "variable", states) for node in graph_nodes(loss))
            weights = [leaf for leaf in leaves if leaf is not states]
            with _without_hooks(weights):
                scaled = loss if scale is None else loss * scale
                own, *others = torch.autograd.grad(scaled, [states, *weights])
            of_states.append(own)
            for weight in weights:  # No more than one sum and one term of a gradient are held.
                term = others.pop(0)
                of_weights[weight] = of_weights[weight].add_(term) if weight in of_weights else term
            total, term = total + loss.detach(), own
        gradients = [torch.cat(of_states), *of_weights.values()]
        return _Taken.apply(total, gradients, scale, self.states, *of_weights)  # type: ignore[no-any-return, no-untyped-call]

    def losses(self) -> tuple[Tensor, Tensor]:
        """Return the model's own loss, and each label's cross-entropy. Neither has a gradient."""
        total, parts = torch.zeros(()), []
        for states, targets in self._chunks(self.states):
            output = self.tail(states, targets)
            total = total + output["loss"] * (len(targets) / len(self.targets))
            parts.append(_entropies(output, targets))
        return total, torch.cat(parts)

    def entropies(self) -> Tensor:
        """Return each label's cross-entropy. The backward pass makes a chunk's logits again."""

        def of_chunk(states: Tensor, targets: Tensor) -> Tensor:
            return _entropies(self.tail(states, None), targets)

        # By the backward pass, the step may have switched an adapter of the head.
        base, backbone = base_of(self.model), _backbone_of(self.model)
        heads = (m for child in base.children() if child is not backbone for m in child.modules())
        again = torch.is_grad_enabled() and len(self.states) > self._chunk()
        again = again and not any(hasattr(module, "enable_adapters") for module in heads)
        run = functools.partial(checkpoint, of_chunk, use_reentrant=False) if again else of_chunk
        return torch.cat([run(*chunk) for chunk in self._chunks(self.states)])

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        """Return one value for each label in the shape of `like`, with 0 for the ignored."""
        return values.new_zeros(like.numel()).index_copy(0, self.places, values).view(like.shape)

    def tail(self, states: Tensor, targets: Tensor | None) -> Any:
        """Run the model from these states on, as one row."""
        named = {}
        if targets is not None and self.task.shifted:  # The last position predicts nothing.
            states, targets = F.pad(states, (0, 0, 0, 1)), F.pad(targets, (1, 0), value=IGNORED)
        if targets is not None:
            named["labels"] = targets[None]
        given = type(self.output)(last_hidden_state=states[None])
        with _replaced(_backbone_of(self.model), lambda *_, **__: given):
            ids = states.new_zeros((1, len(states)), dtype=torch.long)
            return self.model(input_ids=ids, **named, return_dict=True)

    def _chunk(self) -> int:
        """The head's gradient is as large as the logits of as many positions as it is wide."""
        config = base_of(self.model).config.get_text_config()
        logits = _LOGITS_IN_A_CHUNK["cpu" if self.states.is_cpu else "other"]
        return int(max(self.states.shape[-1], logits // config.vocab_size))

    def _chunks(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        count = -(-len(states) // self._chunk())
        return zip(states.tensor_split(count), self.targets.tensor_split(count), strict=True)


class _Taken(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, gradients: Sequence[Tensor], scale: Any, *_: Tensor
    ) -> Tensor:
        ctx.gradients, ctx.scale = gradients, 1 if scale is None else scale
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *given: Tensor) -> Any:
        gradients, ctx.gradients, factor = ctx.gradients, None, given[0] / ctx.scale
        if gradients is None:
            raise RuntimeError(
                "This loss can be backpropagated only once. Pass HuggingFace(labelled_only=False)."
            )
        return None, None, None, *(gradient.mul_(factor) for gradient in gradients)


def labelled(model: nn.Module, inputs: Batch, *, always: bool = False) -> Labelled | None:
    """Run the model's layers. Return None, with nothing run, if the plain call must do the work.

    Without `always`, that is also so if it would be no slower and no larger.
    """
    if torch.compiler.is_compiling() or not _is_usual(model, inputs):
        return None
    if not (task := _task_if_exact(model)):
        return None
    found = _labelled(model, task, inputs, always=always)
    if found is not None and found.output is None:  # Its configuration has changed.
        _EXACT[uncompiled(model)] = dict.fromkeys((False, True), False)
        return None
    return found


def _labelled(model: nn.Module, task: Task, inputs: Batch, *, always: bool) -> Labelled | None:
    ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
    key = "shift_labels" if task.shifted and "shift_labels" in inputs else "labels"
    if ids is None or key not in inputs or inputs[key].shape != ids.shape or ids.ndim != 2:
        return None
    targets = task.targets({"labels": (labels := on_host(inputs[key])), key: labels})
    rows, columns = (targets != IGNORED).nonzero(as_tuple=True)
    vocabulary = base_of(model).config.get_text_config().vocab_size
    dense = (
        len(rows) > _WORTH_PICKING * ids.numel()
        and len(rows) * vocabulary <= _LOGITS_IN_A_CHUNK["cpu"]
    )
    # A plugin that skips the padding must see such labels, which it does in the plain call.
    padded = mask is not None and (mask.ndim != 2 or not on_host(mask)[rows, columns].all())
    if not len(rows) or padded or (dense and not always):
        return None
    plan = [
        rows * ids.shape[1] + columns,
        targets[rows, columns],
        rows * targets.shape[1] + columns,
    ]
    sources, wanted, places = torch.stack(plan).to(ids.device, non_blocking=not ids.is_mps)
    outputs = []

    def take(_module: nn.Module, _inputs: object, output: Any) -> Any:
        outputs.append(output)
        return type(output)(last_hidden_state=output[0][:1, :1].detach())

    def hand_on(_module: nn.Module, given: Any, named: dict[str, Any]) -> Any:
        return given, named | {"labels": inputs.get("labels")} if "labels" in named else named

    backbone = _backbone_of(model)  # Some are handed the labels, as Gemma 3's is.
    with (
        backbone.register_forward_pre_hook(hand_on, with_kwargs=True, prepend=True),
        backbone.register_forward_hook(take),
    ):
        model(**{name: value for name, value in inputs.items() if "labels" not in name})
    (output,) = outputs
    # A balancing loss between experts needs all the positions.
    whole = output[0].shape[:2] == ids.shape and not any("router" in name for name in output)
    states = output[0].flatten(0, 1).index_select(0, sources) if whole else output[0]
    kind = type(output)(last_hidden_state=output[0][:0].detach()) if whole else None
    return Labelled(model, task, kind, states, wanted, places)


def _is_usual(model: nn.Module, inputs: Batch) -> bool:
    """Return whether the loss is the library's, and all else in the batch is for the layers."""
    patched = any("forward" in vars(each) for each in (uncompiled(model), base_of(model)))
    taken = arguments_of(_backbone_of(model))
    return not (patched or has_own_loss(model) or inputs.keys() - taken - {"labels", "return_dict"})


def _task_if_exact(model: nn.Module) -> Task | None:
    verdicts = _EXACT.setdefault(uncompiled(model), {})
    training = torch.is_grad_enabled() and model.training
    if verdicts.get(training) is False:
        return None
    task = task_of(model)
    if training not in verdicts:
        verdicts[training] = task is not None and _is_exact(model, task, training)
    return task if verdicts[training] else None


def _is_exact(model: nn.Module, task: Task, training: bool) -> bool:
    base, adapter, backbone = base_of(model), adapter_config(model), _backbone_of(model)
    config, inner = base.config.get_text_config(), set(backbone.modules())
    # A head that is fetched by itself would be called more often on one rank than on another.
    fetched = any(hasattr(m, "unshard") for m in base.modules() if m not in inner or m is backbone)
    if (
        not task.language
        or backbone is base
        or base.config.is_encoder_decoder
        or (adapter is not None and adapter.is_prompt_learning)
        or fetched
        or any(hasattr(parameter, "ds_id") for parameter in base.parameters())
    ):
        return False
    places, device = torch.arange(16).view(2, 8), next(base.parameters()).device
    ids = 4 + places * 7919 % (config.vocab_size - 4)
    both = torch.stack([ids, ids.masked_fill(places % 3 == 2, IGNORED)])
    ids, labels = both.to(device, non_blocking=device.type != "mps")
    inputs: dict[str, Any] = {"input_ids": ids, "labels": labels}
    inputs |= {"attention_mask": torch.ones_like(inputs["input_ids"]), "return_dict": True}

    targets = task.targets(inputs)

    def plain() -> Tensor:
        logits, _ = task.aligned(output := model(**inputs), inputs)
        entropies = F.cross_entropy(logits.float().mT, targets, reduction="none").flatten()
        mean = entropies.sum() / (targets != IGNORED).sum()
        if on_host((output["loss"] - mean).abs() > 1e-5 * mean):
            raise ValueError("Its loss has another term, which may cover all positions.")
        return torch.cat([output["loss"].view(1) * 4, entropies])

    def fast() -> Tensor:
        found = _labelled(model, task, inputs, always=True)
        if found is None or found.output is None:
            raise ValueError("Its layers return more than their states.")
        return torch.cat(
            [found.loss().view(1) * 4, found.spread(found.entropies(), targets).flatten()]
        )

    with contextlib.suppress(
        AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError
    ):
        return not gap_between(model, plain, fast, training=training)
    return False


def _entropies(output: Any, targets: Tensor) -> Tensor:
    return F.cross_entropy(widened(output["logits"][0, : len(targets)]), targets, reduction="none")


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _backbone_of(model: nn.Module) -> Any:
    base = base_of(model)
    body = getattr(base, "model", base) if base.base_model is base else base.base_model
    return getattr(body, "decoder", body)


@contextlib.contextmanager
def _replaced(module: nn.Module, call: Any) -> Iterator[None]:
    """Unlike another `forward`, this keeps the module's hooks from running again."""
    earlier, module._compiled_call_impl = module._compiled_call_impl, call  # noqa: SLF001
    try:
        yield
    finally:
        module._compiled_call_impl = earlier  # noqa: SLF001


@contextlib.contextmanager
def _without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks get its whole gradient later, in the real backward pass."""
    found = [(own, dict(own)) for w in weights if (own := w._backward_hooks)]  # noqa: SLF001
    try:
        for own, _ in found:
            own.clear()
        yield
    finally:
        for own, hooks in found:
            own.update(hooks)
