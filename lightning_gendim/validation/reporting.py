"""From each rank's pass to one report: gather, measure, summarize.

All ranks make the same collective calls whatever has failed on them, so that none can hang.
"""

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim.bound.certificates import delta_at
from lightning_gendim.capture.sampling import Numbering
from lightning_gendim.lipschitz.suffix import automatic_method
from lightning_gendim.measure.inputs import Inputs, ReportHeader
from lightning_gendim.measure.layers import MeasuredLayer, measure_layers, unmeasured_layer
from lightning_gendim.measure.leaks import Sighting
from lightning_gendim.measure.whole_model import summarize, summarize_without_layers
from lightning_gendim.report import Report, as_report
from lightning_gendim.results.notes import Code, Note
from lightning_gendim.validation.gathering import Gathered, gather
from lightning_gendim.validation.loader_pass import RankResult
from lightning_gendim.validation.ranks import Ranks
from lightning_gendim.validation.run import MonitoredRun


def make_report(
    run: MonitoredRun,
    ranks: Ranks,
    header: ReportHeader,
    own: RankResult | Failure | None,
    numbering: Numbering | None = None,
) -> Report:
    """Every rank must call this. It raises on all of them or on none."""
    gathered = gather(run, ranks, own, numbering)
    # Also on a rank that has failed, which would otherwise make its own choice later.
    method, notes = ranks.together("choose the Lipschitz method", lambda: _method(run, gathered))
    names = gathered.merge.rows_of(ranks.rank)
    inputs, measured = None, dict[str, MeasuredLayer]()
    outcome: tuple[Report, list[Note]] | Failure = Failure("no rank could make the report")
    try:
        if isinstance(own, RankResult) and names:
            inputs = _inputs(run, header, method, own, gathered)
            if gathered.problem:
                raise Failure(gathered.problem)
            if header.measures_layers:
                measured = measure_layers(inputs, names)
    except Exception as error:
        outcome = Failure(explain(error))
        measured = {name: unmeasured_layer(name, outcome.reason) for name in names}
    parts = ranks.all_gather((measured, _sighting(run, gathered)))
    rows = {name: row for part, _ in parts for name, row in part.items()}
    sightings = [seen for _, seen in parts if isinstance(seen, Sighting)]
    for failure in (seen for _, seen in parts if isinstance(seen, Failure)):
        text = f"could not look for leaks: {failure.reason}"
        notes.append(Note(Code.NO_VALUE, text, warns=True, subject="leaks"))
    # One rank writes the report and hands it out, so that all have the very same one.
    try:
        if inputs is not None and ranks.rank == gathered.merge.lead:
            if header.measures_layers:
                data, notes = summarize(inputs, header, rows, notes, sightings)
            else:
                data, notes = summarize_without_layers(inputs, header, notes, sightings)
            outcome = as_report(data), notes
    except Exception as error:
        outcome = Failure(explain(error))
    outcome = ranks.all_gather(outcome)[gathered.merge.lead]
    if isinstance(outcome, Failure):
        raise Failure(outcome.reason)
    report, notes = outcome
    run.warn_about(notes)
    return report


def _sighting(run: MonitoredRun, gathered: Gathered) -> Sighting | Failure | None:
    """Each rank has trained on its own share, and looks for all held-out inputs in that."""
    held = gathered.merge.samples
    try:
        known = run.training_inputs.known(held.input_paths)
        return None if known is None else known.look_for(held)
    except Exception as error:
        return Failure(explain(error))


def _method(run: MonitoredRun, gathered: Gathered) -> tuple[str, list[Note]]:
    """The Lipschitz method, and the report's notes so far."""
    notes = list(gathered.facts.notes)
    method: str = run.options.lipschitz
    if method == "auto":
        rows = gathered.merge.samples.captured_layers
        method, reason = automatic_method(gathered.facts.tails, rows)
        notes.append(Note(Code.CHOICE, f"lipschitz='auto' chose {method}: {reason}"))
    return method, notes


def _inputs(
    run: MonitoredRun, header: ReportHeader, method: str, own: RankResult, gathered: Gathered
) -> Inputs:
    facts = gathered.facts
    return Inputs(
        held=gathered.held(own.held),
        train=own.train,
        reference=own.reference,
        tails=facts.tails,
        lipschitz_method=method,
        training_size=facts.training_size,
        output_module=facts.output_module,
        predictor=facts.predictor,
        options=run.options,
        certificate_delta=delta_at(run.options.delta, header.validation),
        unlabeled=own.unlabeled,
        knows_indices=facts.knows_indices,
        is_augmented=own.is_augmented,
    )
