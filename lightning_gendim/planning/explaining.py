"""What a report says about its predictor: in words, and in notes."""

from lightning_gendim._support.faults import explain
from lightning_gendim.losses import DECISIONS
from lightning_gendim.planning.output import Returned
from lightning_gendim.planning.predictor_finding import NoLabelsError, NotComparedError
from lightning_gendim.planning.survey import Survey
from lightning_gendim.planning.task import Link, ScoredBatch
from lightning_gendim.planning.task_finding import Reading
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.scoring.batches import UnsureOfExamplesError
from lightning_gendim.scoring.comparisons import Form
from lightning_gendim.scoring.differences import differences, other_threshold
from lightning_gendim.scoring.predictors import Predictor, SeveralPredictorsError
from lightning_gendim.tracing.graph import Graph, Node
from lightning_gendim.tracing.operations import MOVES, SAME_VALUES

PASS_SCORED = (
    "have the step return its predictions, and pass "
    "`scored=lambda outputs, batch: (predictions, labels)`"
)
_MOST_NAMED_STEPS = 4


def label_free_note(error: Exception, survey: Survey, warns: bool) -> Note:
    text, options = explain(error), survey.options
    if isinstance(error, UnsureOfExamplesError):
        text += "; pass `batch_size=lambda batch: ...` with the number of independent examples"
    elif options.scored is not None:
        text += "; check `scored`"
    elif options.targets is not None:
        text += f"; check `targets`, or {PASS_SCORED}"
    elif isinstance(error, SeveralPredictorsError):
        text += f"; name one with `output`, or {PASS_SCORED}"
    elif isinstance(error, NotComparedError):
        text += (
            f"; {PASS_SCORED}. If the output is the prediction as it is, "
            "naming the `loss` will do. Pass loss='none' if nothing is to be certified"
        )
    elif not isinstance(error, NoLabelsError):
        text += f"; {PASS_SCORED}. Pass loss='none' if nothing is to be certified"
    return Note(
        Code.LABEL_FREE, f"the bound is label-free, with no error: {text}", None, warns, text
    )


def link_notes(link: Link | None) -> list[Note]:
    if link is None:
        return []
    if link == "sigmoid":
        return [Note(Code.CHOICE, "the output's sigmoid is undone, to logits")]
    return [Note(Code.CHOICE, f"the output's {link} is undone, to centred log-probabilities")]


def predictor_in_words(
    reading: Reading, predictor: Predictor, output: Returned, graph: Graph
) -> str:
    task, first = reading.task, predictor.first
    if task.source == "scored":
        return "what `scored` returns"
    words = "the model's output"
    if output.call.name:
        words = f"the output of `{output.call.name}`"
    if task.source == "output":
        return f"{words}, as it is"
    if not task.on_output and output.node is not None:
        steps = _steps_between(output.node, first.prediction, graph)
        if _joins_other_outputs(output.node, first.prediction, graph):
            words += ", joined with other outputs,"
        if steps:
            words += f" after {steps}"
    words += f", as scored by the step's {first.name}"
    if predictor.signature.labels is not None and task.targets is None:
        words += " against batch" + "".join(f"[{key!r}]" for key in predictor.signature.labels)
    if task.masks and not task.has_positions:
        words += ", on the samples that the step selects"
    return words.replace("[Ellipsis]", "[i]")


def _joins_other_outputs(output: Node, prediction: Node, graph: Graph) -> bool:
    others = graph.ancestors(prediction) - graph.ancestors(output) - graph.descendants(output)
    return any(node.returned_by and node.computed for node in others)


def _steps_between(output: Node, prediction: Node, graph: Graph) -> str:
    between = graph.descendants(output) & graph.ancestors(prediction) - {output}
    ordered = sorted(between, key=lambda node: node.index)
    names = list(dict.fromkeys(f"`{n.op}`" for n in ordered if n.op not in SAME_VALUES | MOVES))
    if len(names) > _MOST_NAMED_STEPS:
        names[_MOST_NAMED_STEPS - 1 :] = ["more"]
    return ", ".join(names)


def task_notes(
    survey: Survey, batch: ScoredBatch, reading: Reading, predictor: Predictor, has_rivals: bool
) -> list[Note]:
    task, first, options = reading.task, predictor.first, survey.options
    notes = []
    if options.loss == "auto" and task.loss != DECISIONS:
        basis = f"the step's {first.name}"
        if first.form is Form.GIVEN:
            basis = "the labels' shape and values"
        notes.append(Note(Code.LOSS, f"loss='auto' chose {task.loss}, from {basis}"))
    if task.source == "step":
        notes += differences(batch.step, first)
    if has_rivals:
        text = "the step has several losses; pass `output` or `scored` to follow another"
        notes.append(Note(Code.CHOICE, text))
    if (level := decision_threshold(batch, reading, predictor)) is not None:
        text = (
            f"the step predicts a label above a probability of {level:.3g}, but the error is that "
            "at 0.5; to certify the step's, have it return its decisions as booleans, and pass "
            "`scored=lambda outputs, batch: (decisions, labels)`"
        )
        notes.append(Note(Code.APPROXIMATE, text, warns=True, subject="threshold"))
    if survey.graphs is not None and not task.has_positions and batch.count != survey.graphs.graphs:
        text = (
            "the examples are nodes or edges of one graph. The certificates assume that the scored "
            "ones were drawn at random from it, and are about others of that graph, not new graphs"
        )
        notes.append(Note(Code.SAMPLES, text))
    if options.unit == "position" and not task.has_positions:
        text = "the loss has one label for each example, so unit='position' has no effect"
        notes.append(Note(Code.CHOICE, text, warns=True, subject="unit"))
    return notes


def decision_threshold(batch: ScoredBatch, reading: Reading, predictor: Predictor) -> float | None:
    if reading.task.source != "step":
        return None
    return other_threshold(batch.step, predictor.first)
