"""The gradients of what was recorded, found by running each tile again under autograd."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._torch import autograd_state
from . import sums
from .graph import Form, Input, Op, RowValue, ops_behind
from .host import Host, TileRequest
from .program import Program, run_op
from .rules import is_in_order
from .sums import ExactSums, RunningSums


def _passes_gradient_on(inp: Input) -> bool:
    return inp.requires_grad and inp.value is not None and not inp.value.is_watched


class TiledBackward:
    """Takes the gradients of some values, its *roots*, to the *ends* of what was recorded.

    An end is an input that is a source, or a value that is watched. It owns the ends' gradients.
    """

    def __init__(self, roots: Mapping[RowValue, Tensor], tensors: Mapping[Input, Tensor]) -> None:
        self._program = program = Program(list(roots))
        self._roots = list(roots.values())
        self._matrices = program.as_matrices(tensors)
        live = ops_behind(roots, _passes_gradient_on)
        self._live = set(live)
        self._trained = [op for op in live if op.trained_weights]
        self._row_ends = {
            inp: op.rows if inp.value is None else inp.value.op.rows
            for op in live
            for inp in op.inputs
            if inp.requires_grad and inp.by_rows and not _passes_gradient_on(inp)
        }
        self._unread = _unread_gemms(program, self._live)
        self._totals: dict[Input, Tensor] = {}

    def run(self, host: Host, most_tile_rows: int) -> dict[Input, Tensor]:
        """Returns the gradient of each end that got one. Rows' gradients may be matrices."""
        if torch.is_grad_enabled():  # the graph that it builds would hold every tile anyway
            return self._run_whole()
        if host.is_exact and not all(map(is_in_order, self._roots)):  # torch sums in memory's order
            host.size_tiles(TileRequest(0, 1, self._program.total_rows * self._program.row_bytes))
            return self._run_whole()
        targets = self._program.targets
        self._roots = [root.reshape(-1, value.width) for value, root in zip(targets, self._roots)]
        request, is_exact = self._request(host.is_exact)
        size = host.size_tiles(request)
        tiles = list(self._program.tiles(min(size.tile_rows, most_tile_rows)))
        rounds = sums.rounds(self._trained, size.gathered_bytes) if is_exact else [[]]
        for number, parts in enumerate(rounds):
            adder = (
                ExactSums(parts, self._totals)
                if is_exact
                else RunningSums(self._trained, self._matrices, self._totals)
            )
            for tile in tiles:
                self._run_tile(tile, adder, number == 0, host)
            adder.finish(self._matrices)
            host.after_tile()
        return self._totals

    def _run_whole(self) -> dict[Input, Tensor]:
        """Runs backward untiled, so each operation meets its recorded shapes and layouts."""
        ends: dict[Input, Tensor] = {}
        builds_graph = torch.is_grad_enabled()

        def runner(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
            for place, inp in enumerate(op.inputs):
                operand = operands[place]
                operand = operand.reshape(*op.leading, inp.width) if inp.by_rows else operand
                if not inp.requires_grad:
                    operand = operand.detach()
                elif op in self._live and not _passes_gradient_on(inp):
                    is_linked = builds_graph and operand.requires_grad
                    operand = operand.view_as(operand) if is_linked else operand.detach()
                    ends[inp] = operand.requires_grad_()
                operands[place] = operand
            return run_op(op, operands, tile)

        program = self._program
        with torch.enable_grad():
            targets = program.run(self._matrices, range(program.total_rows), runner)
            targets = [target.reshape(root.shape) for target, root in zip(targets, self._roots)]
        found = autograd_state.gradients(targets, self._roots, list(ends.values()), builds_graph)
        return {inp: grad for inp, grad in zip(ends, found) if grad is not None}

    def _request(self, must_be_exact: bool) -> tuple[TileRequest, bool]:
        """Returns the memory to ask for, and whether to sum exactly, which few rows make cheap."""
        trained, rows, row_bytes = self._trained, self._program.total_rows, self._program.row_bytes
        whole = sum(inp.width * inp.dtype.itemsize * r.count for inp, r in self._row_ends.items())
        weights = [inp for op in trained for inp in op.trained_weights]
        whole += sum(inp.shape.numel() * inp.dtype.itemsize for inp in weights)
        gathered, summed = sums.whole_bytes(trained), RunningSums.bytes_for(trained)
        if not must_be_exact and summed < gathered:
            return TileRequest(rows, row_bytes, whole + summed), False
        least = sums.least_bytes(trained) if must_be_exact else gathered
        return TileRequest(rows, row_bytes, whole, gathered, least, summed), True

    def _run_tile(
        self, tile: range, adder: ExactSums | RunningSums, is_first_round: bool, host: Host
    ) -> None:
        leaves: dict[Input, Tensor] = {}
        edges: dict[Op, object] = {}  # to the results whose gradients the adder wants

        def runner(op: Op, operands: list[Tensor], tile: range) -> Sequence[Tensor]:
            for place, inp in enumerate(op.inputs):
                if op in self._live and _passes_gradient_on(inp):
                    continue
                operands[place] = operands[place].detach()
                if inp in adder.leaves or (is_first_round and inp in self._row_ends):
                    leaves[inp] = operands[place].requires_grad_()
            if op in self._unread:
                results = [_UnreadGemm.apply(*operands[:2])]
            else:
                results = list(run_op(op, operands, tile))
            if not host.device.is_accelerator:
                # glibc may put each tensor in new pages, so a tile could take as much as them all.
                host.trim()
                for node in filter(None, (result.grad_fn for result in results)):
                    node.register_prehook(lambda _: host.trim())
            if op in adder.ops:
                adder.take_operands(op, operands, op.rows.span(tile))
                if not results[0].requires_grad:
                    results[0] = results[0].detach().requires_grad_()
                edges[op] = get_gradient_edge(results[0])
            return results

        with torch.enable_grad():
            targets = self._program.run(self._matrices, tile, runner)
        host.after_tile()
        pairs = [
            (get_gradient_edge(target), root[value.op.rows.span(tile)])
            for value, target, root in zip(self._program.targets, targets, self._roots)
            if target.requires_grad
        ]
        del targets
        if not (pairs and (leaves or edges)):
            return
        outputs, given = zip(*pairs)
        found = autograd_state.gradients(outputs, given, [*leaves.values(), *edges.values()])
        for inp, gradient in zip(leaves, found):
            if gradient is not None and inp.by_rows:
                self._fill(inp, gradient, tile)
            elif gradient is not None and isinstance(adder, RunningSums):
                adder.take_weight_gradient(inp, gradient)
        for op, gradient in zip(edges, found[len(leaves) :]):
            if gradient is not None:
                adder.take_gradient(op, gradient, op.rows.span(tile))
        host.after_tile()

    def _fill(self, end: Input, gradient: Tensor, tile: range) -> None:
        rows = self._row_ends[end]
        if end not in self._totals:
            skips_rows = all(value.op.rows.chosen is not None for value in self._program.targets)
            make = gradient.new_zeros if skips_rows else gradient.new_empty
            self._totals[end] = make(rows.count, end.width)
        self._totals[end][rows.span(tile)] = gradient


def _unread_gemms(program: Program, live: set[Op]) -> set[Op]:
    """Returns the GEMMs whose results backward does not read, such as an MLP's last one."""
    read: set[Op] = set()
    for op in reversed(program.ops):
        if op in read or not op.saves_nothing or op.trained_weights or op not in live:
            read.update(inp.value.op for inp in op.inputs if inp.value is not None)
    return {op for op in live if op.form is Form.GEMM and op not in read}


class _UnreadGemm(torch.autograd.Function):
    """Takes a GEMM's place in the graph, and returns zeros instead of computing its result."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrix: Tensor) -> Tensor:
        ctx.matrix = matrix
        return rows.new_zeros(len(rows), matrix.size(1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.mm(ctx.matrix.t()), None
