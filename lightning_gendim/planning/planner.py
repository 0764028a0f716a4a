"""Makes the plan from a surveyed batch."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from lightning_gendim._support.diagnostics import UnmeasurableError
from lightning_gendim._support.limits import MAX_ROWS
from lightning_gendim._support.structures import Path, candidate_tensors
from lightning_gendim.planning.choosing import (
    choose_layers,
    is_reordered,
)
from lightning_gendim.planning.layout import Layout
from lightning_gendim.planning.layout_finding import (
    reducer_for_output,
)
from lightning_gendim.planning.plan import Plan, RowPlan
from lightning_gendim.planning.replay import Replay
from lightning_gendim.planning.step_loss import find_losses
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task_finding import FirstBatch, find_task
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.results.records import OUTPUT
from lightning_gendim.tracing.graph import Node, origin_of
from lightning_gendim.tracing.hooks import Call
from lightning_gendim.tracing.naming import CallKey, row_name
from lightning_gendim.tracing.operations import LINKS, SAME_VALUES

_REORDERED = (
    "the model reorders the batch around it, so its vectors match neither labels nor outputs; "
    "for packed sequences, use enforce_sorted=False in place of sorting"
)


def make_plan(survey: Survey, unreadable: Mapping[CallKey, str]) -> Plan:
    """`unreadable` says why some of the survey's candidates could not be captured."""
    return _Planner(survey, unreadable).plan()


class _Planner:
    """Chooses the output, the task and the hidden rows, in that order."""

    def __init__(self, survey: Survey, unreadable: Mapping[CallKey, str]) -> None:
        self._survey, self._tracer, self._size = survey, survey.tracer, survey.size
        self._selection, self._options = survey.selection, survey.options
        self._candidates = {**survey.candidates, **unreadable}

    def plan(self) -> Plan:
        call, path = self._find_output()
        output = self._output_row(call, path)
        node = self._tracer.node(call.key, path)
        assert output.layout is not None
        outputs, _ = output.layout.batch_first(self._survey.outputs[call.key], self._size)
        two_views = output.layout.views > 1 or self._called_on_two_views(call, node)
        first = FirstBatch(self._survey.batch, outputs, self._tracer.graph, node, two_views)
        task, notes = find_task(self._options, first)
        # Logits from before the link are exact, where probabilities may have rounded to 0 or 1.
        logits = None
        if task.link and node:
            logits = self._call_that_returned(self._before_link(node))
        if logits and self._selection.output is None and not output.layout.pooled:
            output = self._output_row(*logits)
            task = replace(task, link=None if task.link == "sigmoid" else "log_softmax")
        rows, problems = self._hidden_rows(node)
        return Plan(
            rows=(*rows, output),
            task=task,
            batch_size=self._survey.batch_size,
            sequence_first=self._survey.layouts.sequence_first,
            replay=self._replay([row.key for row in (*rows, output) if row.layout]),
            notes=(*notes, *(Note(Code.LAYERS, p, warns=True, subject=p) for p in problems)),
        )

    def _output_row(self, call: Call, path: Path) -> RowPlan:
        reducer = reducer_for_output(self._options)
        layout = self._survey.layouts.find(
            call, self._survey.outputs[call.key], reducer, self._survey.views(), path
        )
        return RowPlan(OUTPUT, call.key, layout)

    def _possible_outputs(self) -> list[tuple[Call, Path, Node | None]]:
        """The latest call first, and within it the likeliest tensor."""
        return [
            (call, path, self._tracer.node(call.key, path))
            for call in reversed(self._survey.returned)
            if call.key in self._survey.outputs
            for path, tensor in candidate_tensors(self._survey.outputs[call.key])
            if self._has_batch_axis(tensor)
        ]

    def _has_batch_axis(self, tensor: Tensor) -> bool:
        sizes = {self._size, self._size * self._survey.views()}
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
        calls = [call for call in self._survey.returned if call.key in self._candidates]
        problems = []
        for call in calls:
            nodes = self._tracer.calls[call.key].outputs.values()
            if any(is_reordered(node, self._tracer.graph, output, self._size) for node in nodes):
                self._candidates[call.key] = _REORDERED
        if self._selection.layers is None:
            usable = [
                self._tracer.calls[c.key]
                for c in calls
                if isinstance(self._candidates[c.key], Layout)
            ]
            calls = choose_layers(usable, self._survey.blocks, self._tracer.graph, output)
            reasons = [reason for reason in self._candidates.values() if isinstance(reason, str)]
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
        problem = f"{', '.join(missing)} did not run in the step"
        if fused:
            problem += " (torch's fused attention calls no submodule: watch the whole layer)"
        return [f"{problem}; remove it from `layers`"]

    def _row(self, call: Call, output: Node | None) -> RowPlan:
        name = row_name(call.key, self._tracer.calls)
        layout = self._candidates[call.key]
        if isinstance(layout, str):
            return RowPlan(name, call.key, None, layout)
        node = self._tracer.node(call.key, layout.path)
        same = SAME_VALUES | LINKS
        is_alias = bool(node and output and origin_of(node, same) is origin_of(output, same))
        return RowPlan(name, call.key, layout, aliases_output=is_alias)

    def _replay(self, keys: list[CallKey]) -> Replay:
        outermost = {[*self._tracer.calls[key].call.enclosing()][-1].key for key in keys}
        if len(outermost) > 1:
            return Replay()
        (key,) = outermost
        return Replay(key[0], self._survey.arguments.get(key))
