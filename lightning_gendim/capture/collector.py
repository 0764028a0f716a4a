"""Collects the samples of one pass over a loader, one batch at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lightning_gendim._support.faults import Failure, explain
from lightning_gendim._support.precision import at_least_float32, rounding_of, widest_float
from lightning_gendim._support.structures import KeyPath
from lightning_gendim.capture.batch import CapturedBatch, Keeping, Sampler
from lightning_gendim.capture.contenders import Contenders, examples_at, labelled_positions
from lightning_gendim.capture.example_log import LogWriter
from lightning_gendim.capture.fingerprints import combined, input_paths
from lightning_gendim.capture.label_store import LabelStore, blocks, counting_positions
from lightning_gendim.capture.labels import to_logits
from lightning_gendim.capture.own_labels import why_not_its_own
from lightning_gendim.capture.reducing import Activation, SampleLocations
from lightning_gendim.capture.samples import BATCH_CLASSES, INPUTS, LayerInfo, Samples, coarse
from lightning_gendim.capture.sampling import HostIndices, Indices
from lightning_gendim.capture.totals import Totals
from lightning_gendim.planning.layout import Layout, misfit
from lightning_gendim.planning.plan import Plan
from lightning_gendim.results.records import INPUT, OUTPUT
from lightning_gendim.scoring.pairs import Pairs

_NONE: Indices = np.empty(0, dtype=np.int64)


class Collector:
    """Stores what a plan asks for, from each batch that is added."""

    def __init__(self, plan: Plan, sampler: Sampler, loss_clip: float | None) -> None:
        self.plan, self.sampler = plan, sampler
        self.n = 0
        self._task, self._reservoir, self._loss_clip = plan.task, sampler.reservoir, loss_clip
        self._layouts = {row.name: row.layout for row in plan.hidden} | {OUTPUT: plan.output.layout}
        if plan.parts.input is not None:
            self._layouts = {INPUT: plan.parts.input.layout} | self._layouts
        self._checksum: Tensor | None = None
        self._rows: dict[str, LayerInfo] = {}
        self._labels: LabelStore | None = None
        self._label_problem = ""
        self._label_width = 1
        self._scored_batches = 0
        self._has_inputs = plan.parts.compared_input is not None
        # With a mask that picks the held-out examples, a batch holds the training ones too.
        self._has_fingerprints = plan.task.has_positions or not plan.task.masks
        self._fingerprints = LogWriter(sampler.numbering.ranks)
        self._input_paths: tuple[KeyPath, ...] = ()

    @property
    def keeping(self) -> Keeping:
        if self._task.by_position:
            return "positions"
        if self._task.masked and not self._task.has_positions:
            return "some examples"
        return "examples"

    def add(self, captured: CapturedBatch) -> None:
        positions = self.sampler.advance(captured.size)
        if len(positions) == 0:
            return
        self._label_problem = self._label_problem or captured.label_problem
        if captured.is_skipped:
            return
        self._scored_batches += 1
        self._add_to_checksum(captured.excerpt)
        pairs, padded = captured.pairs, positions
        if len(positions) < captured.size:
            padded = np.pad(positions, (0, captured.size - len(positions)), constant_values=-1)
        self._add_fingerprints(captured.opened.fingerprints, padded)
        if pairs is not None and (len(positions) < captured.size or pairs.owners is not None):
            pairs = pairs.of_the_first(len(positions))
        contenders, examples = self._contenders(captured, pairs, positions)
        self.n += examples
        chosen, slots = self._reservoir.admit(contenders.keys)
        places, kept = contenders.places.only(chosen), _NONE
        if len(slots):
            self._store_rows(captured, places, HostIndices(slots))
        if len(slots) and self._has_inputs:
            self._store_inputs(captured, places, HostIndices(slots))
        if len(slots) and captured.classes is not None:
            classes = HostIndices(places.rows).of(captured.classes)
            self._reservoir.write(BATCH_CLASSES, HostIndices(slots), classes)
        if pairs is not None and self._task.lined_up:
            kept = _pair_indices(places)
        if pairs is not None and len(kept) and not self.plan.output.is_read_as_returned:
            self._store_predictions(pairs, HostIndices(kept), HostIndices(slots))
        if pairs is not None and pairs.labels is not None and not self._label_problem:
            self._label_width = pairs.labels.shape[1]
            with self._reading_labels():
                if self._labels is None:
                    self._labels = LabelStore(
                        self._task,
                        pairs.width,
                        self._loss_clip,
                        self._reservoir,
                        self.sampler.sketcher,
                        LogWriter(self.sampler.numbering.ranks),
                    )
                self._labels.add(pairs, padded, kept, slots[: len(kept)])

    def _contenders(
        self, captured: CapturedBatch, pairs: Pairs | None, positions: Indices
    ) -> tuple[Contenders, int]:
        """The samples that may be kept, and the number of examples that count."""
        task, seed, rows = self._task, self.sampler.seed, np.arange(len(positions))
        examples = len(positions)
        if pairs is not None and pairs.counted is not None and not task.has_positions:
            counted = pairs.counted.any(dim=1)
            if task.lined_up:
                rows = counted.nonzero()[:, 0].cpu().numpy()
            else:
                rows = pairs.owner_of_each()[counted].unique().cpu().numpy()
            examples = len(rows)
        if task.by_position and pairs is not None:
            labelled = counting_positions(pairs, task)
            capacity, points = self._reservoir.capacity, captured.opened.points
            contenders = labelled_positions(pairs, labelled, points, positions, capacity, seed)
        elif task.by_position or (pairs is None and not self.plan.output.is_read_as_returned):
            contenders = examples_at(_NONE, positions, seed)
        else:
            contenders = examples_at(rows[rows < len(positions)], positions, seed)
        for parts in captured.layers.values():
            if not isinstance(parts, str) and parts[0].rows is not None:  # the same for all
                is_copied = np.zeros(parts[0].shape[0] + 1, dtype=bool)
                is_copied[parts[0].rows.indices] = True
                chosen = is_copied.take(contenders.places.rows, mode="clip")
                return contenders.only(chosen.nonzero()[0]), examples
        return contenders, examples

    def _add_fingerprints(self, taken: dict[KeyPath, Tensor], positions: Indices) -> None:
        self._input_paths = input_paths(self.plan.parts.fed, taken)
        columns = [taken[path] for path in self._input_paths]
        if {len(column) for column in columns} != {len(positions)}:
            self._has_fingerprints = False
        elif self._has_fingerprints:
            self._fingerprints.add(positions, torch.stack(columns, dim=1))

    def _store_inputs(
        self, captured: CapturedBatch, places: SampleLocations, slots: HostIndices
    ) -> None:
        try:
            assert captured.inputs is not None
            part, layout = captured.inputs, captured.inputs.layout
            vectors, _ = self._vectors(captured, [part], layout, places, captured.size)
            self._reservoir.write(INPUTS, slots, vectors)
        except Exception:  # the first row stands in for it
            self._has_inputs = False
            self._reservoir.drop(INPUTS)

    def _add_to_checksum(self, excerpt: Tensor | None) -> None:
        if excerpt is not None and self.sampler.numbering.may_repeat:
            values = widest_float(excerpt)
            sums = torch.stack([values.sum(), values.abs().sum(), values.square().sum()])
            if self._checksum is not None:
                sums += self._checksum
            self._checksum = sums

    @contextmanager
    def _reading_labels(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._label_problem = explain(error)

    @contextmanager
    def _storing(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._rows[name] = LayerInfo(problem=explain(error))
            self._reservoir.drop(name)
            self._reservoir.drop(coarse(name))

    def _store_rows(
        self, captured: CapturedBatch, places: SampleLocations, slots: HostIndices
    ) -> None:
        size = captured.size
        if captured.pairs is not None and self._task.lined_up:
            size = len(captured.pairs.scores)
        for name, parts in captured.layers.items():
            layout = self._layouts[name]
            if name in self._rows and self._rows[name].problem:
                continue
            with self._storing(name):
                if isinstance(parts, str) or layout is None:
                    raise Failure(parts)
                vectors, unmasked = self._vectors(captured, parts, layout, places, size)
                self._write(
                    name,
                    slots,
                    vectors,
                    LayerInfo(parts[0].width, parts[0].rounding, unmasked, layout.pooled),
                )
                maps = [replace(p, values=p.coarse) for p in parts if p.coarse is not None]
                if maps:
                    vectors, _ = self._vectors(captured, maps, layout, places, size)
                    self._reservoir.write(coarse(name), slots, vectors)

    def _vectors(
        self,
        captured: CapturedBatch,
        parts: list[Activation],
        layout: Layout,
        places: SampleLocations,
        size: int,
    ) -> tuple[Tensor, bool]:
        reader, sequence_first = captured.opened.reader, self.plan.sequence_first
        sizes = [reader.rows_of(part, layout) for part in parts]
        if sum(sizes) != size and not layout.by_graph:
            raise Failure(misfit(parts[0].shape, size))
        if len(parts) == 1:
            return reader.vectors(parts[0], layout, places, sequence_first)
        found, start = [], 0
        for part, rows in zip(parts, sizes, strict=True):
            within = np.flatnonzero((start <= places.rows) & (places.rows < start + rows))
            found.append(reader.vectors(part, layout, places.only(within, start), sequence_first))
            start += rows
        return torch.cat([vectors for vectors, _ in found]), all(unmasked for _, unmasked in found)

    def _store_predictions(self, pairs: Pairs, kept: HostIndices, slots: HostIndices) -> None:
        if OUTPUT in self._rows and self._rows[OUTPUT].problem:
            return
        with self._storing(OUTPUT):
            dtype, parts = pairs.scores.dtype, []
            for block in blocks(kept.on(pairs.scores.device), pairs.width):
                logits = to_logits(pairs.take(block), self._task.link)
                parts.append(self.sampler.sketcher(logits).to(at_least_float32(dtype)))
            self._write(OUTPUT, slots, torch.cat(parts), LayerInfo(pairs.width, rounding_of(dtype)))

    def _write(self, name: str, slots: HostIndices, vectors: Tensor, info: LayerInfo) -> None:
        before = self._rows.get(name, info)
        if before.width != info.width:
            raise Failure(
                "its size differs between batches; pool it, with `reduce='mean'` for example"
            )
        self._reservoir.write(name, slots, vectors)
        if (
            before.unmasked or name not in self._rows
        ):  # a mask in any batch shows that there are some
            self._rows[name] = info

    def samples(self) -> Samples:
        task, totals, clip, checksum = self._task, Totals(), None, None
        fingerprints = decisions = None
        if self._has_fingerprints and (log := self._fingerprints.log()):
            columns = dict(zip(self._input_paths, log.values.T, strict=True))
            fingerprints = replace(log, values=combined(columns, self._input_paths))
        if self._labels is not None:
            with self._reading_labels():
                self._labels.flush()
                decisions = self._labels.decisions.log()
            totals, clip = self._labels.tally.totals(), self._labels.tally.clip
        problem = self._label_problem
        if totals.invalid:
            problem = f"some labels are out of range for {task.loss}; pass `scored` or `loss`"
        if self._checksum is not None:
            checksum = tuple(self._checksum.tolist())
        rows = {name: self._rows.get(name, LayerInfo()) for name in self._layouts}
        for name in self.plan.parts.seeing_labels:
            rows[name] = replace(rows[name], sees_labels=True)
        samples = Samples(
            n=self.n,
            keys=self._reservoir.keys,
            columns=self._reservoir.columns,
            layers=rows,
            loss=task.loss,
            totals=totals,
            loss_clip=clip,
            label_problem=problem,
            checksum=checksum,
            lined_up=task.lined_up,
            by_position=task.by_position,
            has_positions=task.has_positions,
            label_width=self._label_width,
            skipped_batches=self.sampler.real_batches - self._scored_batches,
            fingerprints=fingerprints,
            input_paths=self._input_paths,
            decisions=decisions,
            has_inputs=self._has_inputs,
        )
        if task.is_assumed and (reason := why_not_its_own(samples)):
            return samples.unscored(reason)
        return samples


def _pair_indices(places: SampleLocations) -> Indices:
    if places.cells is None:
        return places.rows
    return places.rows * math.prod(places.grid) + places.cells
