"""The first batch of a run: watches every module, and then makes the plan.

The model is not run a second time, which could change its state. So whatever might become a row
is kept until the plan says what does.
"""

from collections import deque
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from lightning_gendim._support.diagnostics import UnmeasurableError, explain
from lightning_gendim._support.limits import MAX_ROWS
from lightning_gendim._support.structures import Path, candidate_tensors, map_tensors
from lightning_gendim.capture.reducing import Taken, Taker
from lightning_gendim.options import Options
from lightning_gendim.planning.choosing import (
    choose_layers,
    is_reordered,
    merges_paths,
    repeated_modules,
)
from lightning_gendim.planning.layouts import (
    BatchSize,
    LayoutFinder,
    reducer_for,
    reducer_for_output,
)
from lightning_gendim.planning.plan import Plan, RowPlan
from lightning_gendim.planning.replay import Arguments, Replay, describe_arguments
from lightning_gendim.planning.step_loss import find_losses
from lightning_gendim.planning.task_finding import FirstBatch, find_task
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.graph import Node, origin_of
from lightning_gendim.tracing.hooks import Call, Observer
from lightning_gendim.tracing.naming import ROOT, CallKey, Selection, row_name
from lightning_gendim.tracing.operations import LINKS, SAME_VALUES
from lightning_gendim.tracing.tracer import Tracer

_SMALL_OUTPUT = 2**20
_RECENT_OUTPUTS = 16
_REORDERED = (
    "the model reorders the batch around it, so its vectors match neither labels nor outputs; "
    "for packed sequences, use enforce_sorted=False in place of sorting"
)


class Discovery(Observer):
    def __init__(
        self, selection: Selection, options: Options, tracer: Tracer, taker: Taker, size: int
    ) -> None:
        self.taken: dict[CallKey, Taken | str] = {}
        self._outputs: dict[CallKey, Any] = {}
        """The results of calls that may turn out to be the prediction."""
        self._selection, self._options = selection, options
        self._tracer, self._taker, self._size = tracer, taker, size
        self._layouts = LayoutFinder(selection.modules[ROOT], size)
        self._repeated = repeated_modules(selection.modules[ROOT])
        self._returned: list[Call] = []
        self._blocks: set[Call] = set()
        self._recent: deque[CallKey] = deque()
        self._large: list[CallKey] = []
        self._arguments: dict[CallKey, Arguments | None] = {}

    def enter(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        while self._large:  # the model goes on, so these were not its output
            del self._outputs[self._large.pop()]
        if call.parent is None:
            self._arguments[call.key] = describe_arguments(args, kwargs, self._tracer.recorder)

    def exit(self, call: Call, output: Any) -> None:
        self._returned.append(call)
        self._layouts.notice(call, output)
        self._hold(call, output)
        automatic = self._selection.layers is None
        if automatic:
            self._close_block(call)
        if (automatic and not self._inside_known_block(call)) or self._selection.includes(
            *call.key
        ):
            try:
                reducer = reducer_for(self._options, call)
                layout = self._layouts.find(call, output, reducer, self._views())
                self.taken[call.key] = self._taker.take(call, output, layout)
            except Exception as error:
                self.taken[call.key] = explain(error)

    def _hold(self, call: Call, output: Any) -> None:
        wanted = self._selection.output
        tensors = [tensor for _, tensor in candidate_tensors(output) if not tensor.is_nested]
        if not tensors or (
            wanted and (wanted[0] != call.name or wanted[1] not in (None, call.occurrence))
        ):
            return
        limit = _SMALL_OUTPUT * (1 if call.parent else 16)
        if not wanted and min(tensor.numel() for tensor in tensors) > limit:
            self._outputs[call.key] = output
            self._large.append(call.key)
            return
        # A copy, because the step may go on to change its output in place.
        self._outputs[call.key] = map_tensors(
            output, lambda _, t: t.detach().clone() if wanted or t.numel() <= limit else t
        )
        if call.parent and not wanted:
            self._recent.append(call.key)
            if len(self._recent) > _RECENT_OUTPUTS:
                del self._outputs[self._recent.popleft()]

    def _close_block(self, call: Call) -> None:
        """A block is the innermost repeated module that merges paths. No row lies inside one."""
        if id(call.module) not in self._repeated:
            return
        if any(call in block.enclosing() for block in self._blocks):
            return
        fused = isinstance(call.module, nn.TransformerEncoderLayer)
        if fused or merges_paths(
            self._tracer.graph.nodes[self._tracer.calls[call.key].first_node :]
        ):
            self._blocks.add(call)
            for key in [k for k in self.taken if call in self._tracer.calls[k].call.enclosing()]:
                del self.taken[key]

    def _inside_known_block(self, call: Call) -> bool:
        classes = {type(block.module) for block in self._blocks} - {nn.Sequential}
        return call.parent is not None and any(
            type(outer.module) in classes for outer in call.parent.enclosing()
        )

    def _views(self) -> int:
        """How many batches the step has stacked along the batch axis."""
        for node in self._tracer.graph.nodes:
            if node.op in ("cat", "vstack") and node.carries_features and node.shape:
                parts = node.parents
                stacked = node.shape[0] == self._size * len(parts)
                if stacked and all(part.shape[0] == self._size for part in parts):
                    return len(parts)
        return 1

    def plan(self, batch: Any, batch_size: BatchSize) -> Plan:
        call, path = self._find_output()
        output = self._output_row(call, path)
        node = self._tracer.node(call.key, path)
        assert output.layout is not None
        outputs, _ = self._taker.batch_first(self._outputs[call.key], output.layout)
        two_views = output.layout.views > 1 or self._called_on_two_views(call, node)
        first = FirstBatch(batch, outputs, self._tracer.graph, node, two_views)
        task, problem = find_task(self._options, first)
        # Logits from before the link are exact, where probabilities may have rounded to 0 or 1.
        logits = self._call_that_returned(self._before_link(node)) if task.link and node else None
        if logits and self._selection.output is None and not output.layout.pooled:
            output = self._output_row(*logits)
            task = replace(task, link=None if task.link == "sigmoid" else "log_softmax")
        rows, problems = self._hidden_rows(node)
        return Plan(
            rows=(*rows, output),
            task=task,
            batch_size=batch_size,
            sequence_first=self._layouts.sequence_first,
            replay=self._replay([row.key for row in (*rows, output) if row.layout]),
            problems=(*problems, *filter(None, [problem])),
        )

    def returned(self, key: CallKey) -> tuple[Call, Any]:
        return self._tracer.calls[key].call, self._outputs[key]

    def _output_row(self, call: Call, path: Path) -> RowPlan:
        reducer = reducer_for_output(self._options)
        layout = self._layouts.find(call, self._outputs[call.key], reducer, self._views(), path)
        return RowPlan(OUTPUT, call.key, layout)

    def _possible_outputs(self) -> list[tuple[Call, Path, Node | None]]:
        """The latest call first, and within it the likeliest tensor."""
        return [
            (call, path, self._tracer.node(call.key, path))
            for call in reversed(self._returned)
            if call.key in self._outputs
            for path, tensor in candidate_tensors(self._outputs[call.key])
            if self._has_batch_axis(tensor)
        ]

    def _has_batch_axis(self, tensor: Tensor) -> bool:
        sizes = {self._size, self._size * self._views()}
        has_axis = not tensor.is_nested and not sizes.isdisjoint(tensor.shape[:2])
        return has_axis or callable(reducer_for_output(self._options))

    def _find_output(self) -> tuple[Call, Path]:
        graph, possible = self._tracer.graph, self._possible_outputs()
        if not possible:
            name = self._options.output
            what = "no module" if name is None else f"`output={name!r}` never ran, or never"
            raise UnmeasurableError(
                f"{what} returned a floating-point tensor with an axis of {self._size} samples; "
                "pass `output`, and `reduce={'output': function}` if it has no such axis"
            )
        for loss in find_losses(graph)[:1]:
            upstream = graph.ancestors(loss.prediction)
            feeding = [(call, path, node) for call, path, node in possible if node in upstream]
            # The one nearest to the loss; of equals, the outermost, which returned last.
            possible = (
                sorted(feeding, key=lambda item: -item[2].index if item[2] else 0) or possible
            )
        possible = [item for item in possible if item[2] is not None] or possible
        call, path, node = possible[0]
        upstream = graph.ancestors(node) if node else set()
        for earlier, earlier_path, earlier_node in possible:
            is_first_view = earlier.key == (call.name, 0) and earlier_path == path
            if is_first_view and earlier_node not in upstream and not self._selection.output:
                return earlier, path
        return call, path

    def _called_on_two_views(self, call: Call, node: Node | None) -> bool:
        graph = self._tracer.graph

        def inputs(of: Node | None) -> set[Node]:
            return {n for n in graph.ancestors(of) if n.source is not None} if of else set()

        second = self._tracer.calls.get((call.name, 1))
        others = second.outputs.values() if second else ()
        return any(inputs(other) - inputs(node) for other in others)

    @staticmethod
    def _before_link(node: Node) -> Node | None:
        last = origin_of(node, SAME_VALUES)
        return origin_of(last.parents[0], SAME_VALUES) if last.op in LINKS else None

    def _call_that_returned(self, values: Node | None) -> tuple[Call, Path] | None:
        for call, path, node in self._possible_outputs():
            if node and len(node.shape) <= 2 and origin_of(node, SAME_VALUES) is values:
                return call, path
        return None

    def _hidden_rows(self, output: Node | None) -> tuple[list[RowPlan], list[str]]:
        calls = [call for call in self._returned if call.key in self.taken]
        problems = []
        for call in calls if output else ():
            nodes = self._tracer.calls[call.key].outputs.values()
            if any(is_reordered(node, self._tracer.graph, output, self._size) for node in nodes):
                self.taken[call.key] = _REORDERED
        if self._selection.layers is None:
            usable = [
                self._tracer.calls[c.key] for c in calls if isinstance(self.taken[c.key], Taken)
            ]
            calls = choose_layers(usable, self._blocks, self._tracer.graph, output)
            reasons = [reason for reason in self.taken.values() if isinstance(reason, str)]
            if _REORDERED in reasons:
                problems.append(f"some layers are left out: {_REORDERED}")
            elif reasons and not calls:
                problems.append(f"no hidden layer can be measured; of one, {reasons[0]}")
        else:
            if len(calls) >= MAX_ROWS:
                problems.append(
                    f"the layers were called {len(calls)} times a batch; only the last "
                    f"{MAX_ROWS - 1} calls have rows. Choose calls with 'name#0'"
                )
                calls = calls[1 - MAX_ROWS :]
            problems += self._never_ran()
        return [self._row(call, output) for call in calls], problems

    def _never_ran(self) -> list[str]:
        missing = self._selection.never_ran(self._tracer.calls)
        if not missing:
            return []
        modules = self._selection.modules.values()
        fused = any(isinstance(module, nn.MultiheadAttention) for module in modules)
        hint = " (torch's fused attention calls no submodule: watch the whole layer)" * fused
        return [f"{', '.join(missing)} did not run in the step{hint}; remove it from `layers`"]

    def _row(self, call: Call, output: Node | None) -> RowPlan:
        name = row_name(call.key, self._tracer.calls)
        taken = self.taken[call.key]
        if isinstance(taken, str):
            return RowPlan(name, call.key, None, taken)
        node = self._tracer.node(call.key, taken.layout.path)
        same = SAME_VALUES | LINKS
        is_alias = bool(node and output and origin_of(node, same) is origin_of(output, same))
        return RowPlan(name, call.key, taken.layout, aliases_output=is_alias)

    def _replay(self, keys: list[CallKey]) -> Replay:
        outermost = {[*self._tracer.calls[key].call.enclosing()][-1].key for key in keys}
        if len(outermost) > 1:
            return Replay()
        (key,) = outermost
        return Replay(key[0], self._arguments.get(key))
