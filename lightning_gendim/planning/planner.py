"""Makes the plan from a surveyed batch: the predictor, the output, the task, and then the rows."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from lightning_gendim._support.faults import Failure
from lightning_gendim.losses import DECISIONS
from lightning_gendim.planning import explaining
from lightning_gendim.planning.batch_parts import BatchPartFinder
from lightning_gendim.planning.explaining import NoLabelsError, NotComparedError
from lightning_gendim.planning.layer_finding import LayerFinder, Shapes, Target
from lightning_gendim.planning.layout import reducer_for_output
from lightning_gendim.planning.lining_up import is_a_window
from lightning_gendim.planning.output import OutputFinder, Returned, link_before, link_of
from lightning_gendim.planning.plan import LayerPlan, OutputPlan, Plan
from lightning_gendim.planning.predictor_finding import Scored, ScoredFinder, StepEnd
from lightning_gendim.planning.replay import Replay
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task import Link, Task
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.scoring.batches import Examples
from lightning_gendim.scoring.comparisons import Form
from lightning_gendim.scoring.given import NoFittingLossError
from lightning_gendim.scoring.pairs import Pairs
from lightning_gendim.scoring.selection import routes_of
from lightning_gendim.tracing.graph import Node, Weight
from lightning_gendim.tracing.hooks import MOST_CALLS_AFTER_A_LOSS
from lightning_gendim.tracing.operations import LOSS_CALLS

_APART = "the scored predictions cannot be matched with the layers' samples"


@dataclass(frozen=True)
class PlanningResult:
    """A plan, and what else its batch has shown."""

    plan: Plan
    count: int
    pairs: Pairs | None
    forwards: list[int]
    """The forward passes whose samples count."""
    scores: Node | None
    """Where the last row is in the graph."""
    replay: Replay
    is_provisional: bool = False
    """Whether the step may only have skipped this batch's loss."""


def make_plan(survey: Survey, shapes: Shapes, end: StepEnd) -> PlanningResult:
    options = survey.options
    if options.loss == "none":
        return _label_free_plan(survey, shapes, [])
    try:
        scored = ScoredFinder(survey, end).find()
    except Exception as caught:
        error = caught
        if end.was_cut and isinstance(error, NoLabelsError):
            error = Failure(
                f"{error}, and what follows {MOST_CALLS_AFTER_A_LOSS} model calls after a loss "
                "is not read"
            )
        is_asked = (
            options.loss != "auto" or options.targets is not None or options.scored is not None
        )
        is_unsure = end.is_the_users and not isinstance(error, NoLabelsError)
        warns = is_asked or is_unsure or isinstance(error, NoFittingLossError)
        notes = [explaining.label_free_note(error, survey, warns)]
        planned = _label_free_plan(survey, shapes, notes)
        return replace(planned, is_provisional=isinstance(error, NotComparedError))
    return _scored_plan(survey, shapes, scored)


def _label_free_plan(survey: Survey, shapes: Shapes, notes: list[Note]) -> PlanningResult:
    outputs, examples, count = OutputFinder(survey, survey.size), survey.examples, survey.size
    output = found = outputs.find(None)
    graphs = survey.graphs
    if graphs and graphs.index and examples.function is None and len(found.tensor) != count:
        examples, count = Examples(graphs.index), len(found.tensor)
        if count == graphs.graphs:
            examples = replace(examples, form="graphs")
    link = _link_of_a_row(found, outputs)
    notes = [*notes, *explaining.link_notes(link)]
    if link and (logits := outputs.before_its_link(found)):
        output, link = logits, link_before(link)
    forwards = [output.call.occurrence]
    target = Target(output.call, found.node, count, forwards)
    rows, layer_notes = LayerFinder(survey, shapes, target).find()
    last = OutputPlan(output.call.key, outputs.layout(output), link)
    plan = _plan(survey, rows, last, Task(), examples, [*notes, *layer_notes])
    plan = _with_batch_parts(plan, survey, target, count)
    return PlanningResult(plan, count, None, forwards, output.node, _replay(survey, plan))


def _with_batch_parts(plan: Plan, survey: Survey, target: Target, count: int) -> Plan:
    parts, notes = BatchPartFinder(survey, plan.task, target, count).find(plan.hidden)
    return replace(plan, parts=parts, notes=(*plan.notes, *notes))


def _link_of_a_row(output: Returned, outputs: OutputFinder) -> Link | None:
    if output.tensor.ndim != 2 or outputs.layout(output).pooled:
        return None
    return link_of("none", output.node, output.tensor)


def _plan(
    survey: Survey,
    rows: list[LayerPlan],
    output: OutputPlan,
    task: Task,
    examples: Examples,
    notes: list[Note],
) -> Plan:
    if (failure := survey.tracer.recorder.failure) and not any(note.warns for note in notes):
        text = f"the step could not be followed, so no layer has a spectral constant: {failure}"
        notes = [*notes, Note(Code.APPROXIMATE, text, warns=True, subject="recording")]
    index = None
    if survey.graphs is not None:
        index = survey.graphs.index
    return Plan(
        tuple(rows),
        output,
        task,
        examples,
        index,
        survey.layouts.sequence_first,
        survey.graphs is not None,
        notes=tuple(notes),
    )


def _scored_plan(survey: Survey, shapes: Shapes, scored: Scored) -> PlanningResult:
    task, pairs, output = scored.reading.task, scored.reading.pairs, scored.output
    count, scores, notes = scored.batch.count, scored.reading.scores, list(scored.notes)
    outputs = OutputFinder(survey, count)
    layout, forwards = outputs.layout(output), [output.call.occurrence]
    size = len(layout.batch_first(survey.outputs[output.call.key], count == 1)[0])
    is_pooled = task.by_position and not survey.options.keeps_positions and size == count
    if task.lined_up and not is_pooled:
        parts = [o.call.occurrence for o in outputs.calls_like(output) if o.node in pairs.outputs]
        forwards = parts or forwards
        target = Target(output.call, output.node, size, forwards)
        if task.by_position:
            target = replace(target, grid=pairs.grid, scores=scores)
        rows, layer_notes = LayerFinder(survey, shapes, target).find()
        is_read_as_returned = reducer_for_output(survey.options) != "auto" and size == count
        last = OutputPlan(output.call.key, layout, is_read_as_returned=is_read_as_returned)
    elif size == count and not _is_pasted(
        survey, scored
    ):  # the layers have their own samples, without labels
        task, scores = replace(task, lined_up=False), output.node
        target = Target(output.call, scores, count, forwards)
        rows, layer_notes = LayerFinder(survey, shapes, target).find()
        last = OutputPlan(output.call.key, layout, _link_of_a_row(output, outputs))
        notes.append(_not_lined_up(task, is_pooled))
    else:  # the scored predictions are the only row, and so line up with their labels
        task, scores, rows = replace(task, lined_up=True), None, []
        target = Target(output.call, None, 0, [])
        text, is_asked = f"no hidden layer is measured: {_APART}", bool(survey.selection.layers)
        layer_notes = [Note(Code.LAYERS, text, warns=is_asked, subject=text)]
        last = OutputPlan(output.call.key, layout, is_read_as_returned=False)
    plan = _plan(survey, rows, last, task, scored.batch.examples, [*notes, *layer_notes])
    results = _results(scored)
    plan = replace(
        _with_batch_parts(plan, survey, target, count),
        in_parts=len(pairs.outputs) > 1,
        opaque=_opaque_modules(survey, scored, results),
        ends_at_its_loss=_ends_at_its_loss(survey, scored),
    )
    replay = replace(
        _replay(survey, plan),
        output=output.node,
        results=tuple(results),
        prediction=scored.predictor.first.prediction,
    )
    return PlanningResult(plan, count, pairs, forwards, scores, replay)


def _is_pasted(survey: Survey, scored: Scored) -> bool:
    node, prediction = scored.output.node, scored.predictor.first.prediction
    return node is not None and is_a_window(survey.tracer.graph, node, prediction)


def _not_lined_up(task: Task, is_pooled: bool) -> Note:
    reason = _APART
    if is_pooled:
        reason = "the layers are pooled over each example, and the labels are for its positions"
    elif task.loss == DECISIONS:
        reason = "`scored` gives decisions, which have an error but no loss"
    return Note(Code.LABEL_FREE, f"the bound is label-free: {reason}")


def _results(scored: Scored) -> list[Node | Weight]:
    """The nodes that hold all that the step does to score its output."""
    first, consumers = scored.predictor.first, scored.batch.step.consumers
    if first.form is Form.GIVEN:
        return [first.prediction, first.target]
    routes = [
        route for each in scored.predictor.comparisons for route in routes_of(each, consumers)
    ]
    return list(dict.fromkeys(route.nodes[-1] for route in routes))


def _opaque_modules(survey: Survey, scored: Scored, results: list[Node | Weight]) -> frozenset[str]:
    """The outermost modules that hold neither the output module nor any of the scoring."""
    graph, output = survey.tracer.graph, scored.output
    own = [t for t in survey.tracer.calls.values() if t.call.name == output.call.name]
    outputs = {node for traced in own if (node := traced.outputs.get(output.path))}
    after = graph.descendants(*outputs) - graph.ancestors(*outputs)
    needed = graph.ancestors(*(node for node in results if isinstance(node, Node)))
    scoring = needed & after
    # Labels and masks, as far as they join the scoring and do not only feed the model.
    data = [parent for node in scoring for parent in node.parents if not parent.computed]
    data += [node for node in results if isinstance(node, Node) and not node.computed]
    indices = sorted(node.index for node in scoring | graph.ancestors(*data))
    busy = {outer.name for t in own if t.call.parent for outer in t.call.parent.enclosing()}
    for traced in survey.tracer.calls.values():
        if bisect_left(indices, traced.first_node) < bisect_left(indices, traced.end_node):
            busy.add(traced.call.name)
    calls = [traced.call for traced in survey.tracer.calls.values()]
    return frozenset(c.name for c in calls if not c.parent or c.parent.name in busy) - busy


def _ends_at_its_loss(survey: Survey, scored: Scored) -> bool:
    calls = [node for node in survey.tracer.graph.nodes if node.op in LOSS_CALLS]
    return scored.reading.task.source == "step" and calls == [scored.predictor.first.node]


def _replay(survey: Survey, plan: Plan) -> Replay:
    keys = [plan.output.key, *(row.key for row in plan.hidden if row.layout)]
    outermost = {[*survey.tracer.calls[key].call.enclosing()][-1].key for key in keys}
    if len(outermost) > 1 or plan.in_parts:
        return Replay()
    (key,) = outermost
    return Replay(key[0], survey.arguments.get(key))
