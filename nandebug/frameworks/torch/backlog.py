"""Ops wait here to be traced, so that an accelerator is asked about many at once and not made to wait for each."""

from collections.abc import Callable

import torch

from nandebug.frameworks.torch.blocks import Block, Ref
from nandebug.frameworks.torch.steps import Step
from nandebug.frameworks.torch.tensors import answers_at_once

MAX_STEPS = 500  # well inside the recorder's window, so that no waiting node loses its operands
MAX_BYTES = 1 << 30


class Backlog:
    def __init__(self, trace: Callable[[Step, list[float | None]], None]) -> None:
        self._trace = trace
        self.steps: list[Step] = []
        self._blocks: set[Block] = set()
        self._bytes = 0

    def is_ready(self, refs: list[Ref]) -> bool:
        """Nothing that waits concerns these, as with an optimizer's step count on the CPU."""
        return all(
            ref.block not in self._blocks and (ref.tensor is None or answers_at_once(ref.tensor)) for ref in refs
        )

    def add(self, step: Step) -> None:
        refs = [*step.reads, *(output.ref for output in step.outputs)]
        if self.is_ready(refs):
            self._trace(step, [None if each.check is None else each.check.item() for each in step.outputs])
            return
        for ref in refs:
            if ref.tensor is not None:
                # Detached, it keeps no autograd graph alive, and keeps its shape whatever happens to the tensor.
                ref.tensor = ref.tensor.detach()
                if ref.block not in self._blocks:
                    self._blocks.add(ref.block)
                    self._bytes += ref.block.nbytes
                ref.block.waiting.append(ref)
        self.steps.append(step)

    def preserve(self, block: Block, also: list[Ref]) -> None:
        """The block is about to be written: what waits on it, and these, get copies of their own."""
        copies: dict[object, torch.Tensor] = {}
        for ref in (*block.waiting, *also):
            if ref.tensor is not None:
                if ref.layout not in copies:
                    copies[ref.layout] = ref.tensor.clone()
                    self._bytes += copies[ref.layout].nbytes * bool(self.steps)
                ref.tensor = copies[ref.layout]
        block.waiting = []

    def flush_if_full(self) -> None:
        if len(self.steps) > MAX_STEPS or self._bytes > MAX_BYTES:
            self.flush()

    def flush(self) -> None:
        steps, self.steps = self.steps, []
        for block in self._blocks:
            block.waiting = []
        self._blocks, self._bytes = set(), 0
        groups: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
        for check in (output.check for step in steps for output in step.outputs if output.check is not None):
            groups.setdefault((check.device, check.dtype), []).append(check)
        values: dict[int, float] = {}
        for (device, _), checks in groups.items():
            if device.type != "cpu":
                torch.accelerator.synchronize(device)  # the checks may have run on several streams
            values.update(zip(map(id, checks), torch.stack(checks).tolist(), strict=True))
        steps.reverse()
        while steps:
            step = steps.pop()
            self._trace(step, [values.get(id(output.check)) for output in step.outputs])
