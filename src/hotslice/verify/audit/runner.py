"""Auditing one part: samples are fetched ahead while threads verify those that have arrived."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from itertools import batched, tee

import msgspec
import numpy as np

from hotslice.checkpoint.weight_reader import WeightReader
from hotslice.errors import HotsliceError
from hotslice.formats.packed import RawTensor
from hotslice.formats.schemes import FLOAT_DTYPES
from hotslice.verify.audit.matching import WeightPair
from hotslice.verify.audit.plan import AuditPart
from hotslice.verify.audit.samples import PairSamples, SideSample, draw_samples
from hotslice.verify.measuring import find_extreme_rows
from hotslice.verify.pairing import check_gate_up_pairs, create_result
from hotslice.verify.reasons import ReasonCode
from hotslice.verify.result import VerificationResult
from hotslice.verify.sampled_weight import limit_thread_count
from hotslice.verify.verifier import WeightVerifier

RETRY_BATCH_SIZE = 64
PREFETCH_SIZE = 96 << 20  # bytes in flight, for each of the two checkpoints
# Smoothing changes the norms and biases that feed a linear module within a layer.
_NEVER_SMOOTHED = re.compile(r"\.[qk]_(?:layer)?norm|score_correction|expert_bias")

Fetched = Mapping[str, RawTensor] | None


@dataclass(frozen=True)
class PartAuditor:
    part: AuditPart
    verifier: WeightVerifier
    source_reader: WeightReader
    reference_reader: WeightReader | None = None
    _: KW_ONLY
    keep_samples: bool = True  # If False, they leave the store as soon as they have arrived.

    def run(
        self,
        thread_count: int,
        report_progress: Callable[[], None] = lambda: None,
        report_retry_error: Callable[[HotsliceError], None] = lambda _: None,
    ) -> list[VerificationResult]:
        """A result for each pair, in order. `report_progress` is called between them."""
        pairs = self.part.pairs
        weights = ([side.weight for side in (p.source, p.reference) if side] for p in pairs)
        # Each weight counts twice, because a remote sample is mapped and also copied.
        thread_count = limit_thread_count(
            thread_count, ([*pair, *pair] for pair in weights), smoothed=self.part.is_smoothed
        )
        samples, source_samples, reference_samples = tee(map(self._draw_samples, pairs), 3)
        sources = self._prefetch(self.source_reader, (drawn.source for drawn in source_samples))
        references = self._prefetch(self.reference_reader, (d.reference for d in reference_samples))
        results: list[VerificationResult] = []
        pending: deque[Future[VerificationResult]] = deque()
        by_name = {pair.name: pair for pair in pairs}

        def verify_crossed(name: str, reference_name: str) -> VerificationResult:
            pair = msgspec.structs.replace(
                by_name[name], reference=by_name[reference_name].reference
            )
            return self._verify(pair, self._draw_samples(pair), None, None)

        with ThreadPoolExecutor(thread_count) as pool:
            for arguments in zip(pairs, samples, sources, references, strict=False):
                pending.append(pool.submit(self._verify, *arguments))
                if len(pending) > 2 * thread_count:
                    results.append(pending.popleft().result())
                    report_progress()
            results += (future.result() for future in pending)
            try:
                self._retry_failures(results, pool)
            except HotsliceError as error:  # The first fetch may have come from the store.
                report_retry_error(error)
            check_gate_up_pairs(results, verify_crossed, pool.map)
        return results

    def _retry_failures(self, results: list[VerificationResult], pool: ThreadPoolExecutor) -> None:
        """A reply can be corrupted in transit, so a weight is fetched twice before it fails."""
        readers = self.source_reader, self.reference_reader
        remote = [
            reader if reader and reader.location.kind != "folder" else None for reader in readers
        ]

        def refetch(reader: WeightReader | None, side: SideSample | None) -> Fetched:
            if not (reader and side):
                return None
            tensors = reader.request_tensors(side.list_ranges(), refresh=True).result()
            return None if side.is_streamed else tensors  # Its chunks are read from the store.

        def retry(index: int) -> bool:
            pair = self.part.pairs[index]
            samples = self._draw_samples(pair)
            fetched = map(refetch, remote, samples[:2])
            results[index] = self._verify(pair, samples, *fetched)
            return results[index].status != "fail"

        failed = [
            i for i, p in enumerate(self.part.pairs) if p.source and results[i].status == "fail"
        ]
        # If a whole batch fails again, the checkpoint is at fault, and the rest would fail too.
        for batch in batched(failed if any(remote) else (), RETRY_BATCH_SIZE):
            if not any(list(pool.map(retry, batch))):
                return

    def _draw_samples(self, pair: WeightPair) -> PairSamples:
        return draw_samples(
            pair,
            self.part.sampling,
            is_source_local=self.part.source.is_local,
            find_blank_rows=self._find_blank_rows,
        )

    def _find_blank_rows(self, side: SideSample) -> np.ndarray | None:
        source = side.open(self.source_reader, None)
        return None if source.find_format_error() else source.blank

    def _verify(
        self, pair: WeightPair, samples: PairSamples, *fetched: Fetched
    ) -> VerificationResult:
        """If a source has infinities outside the reference's sample, those rows are added to it."""
        result = self._verify_samples(pair, samples, *fetched)
        is_dense = result.format.upper() in FLOAT_DTYPES
        if not (is_dense and samples.source and samples.reference and self.part.source.is_local):
            return result
        if all(reason.code != ReasonCode.NOT_FINITE for reason in result.reasons):
            return result
        source = samples.source.open(self.source_reader, None)
        if (rows := find_extreme_rows(self.verifier.backend, source)) is None:
            return result
        samples = draw_samples(
            pair,
            self.part.sampling,
            is_source_local=True,
            find_blank_rows=lambda _: rows | source.blank,
        )
        return self._verify_samples(pair, samples, None, None)

    def _verify_samples(
        self,
        pair: WeightPair,
        samples: PairSamples,
        source_bytes: Fetched,
        reference_bytes: Fetched,
    ) -> VerificationResult:
        location = pair.key._asdict() if pair.key else {"layer": pair.layer}
        result = create_result(
            pair.name, pair.source.weight if pair.source else None, kind=pair.kind, **location
        )
        if samples.source is None:
            result.format = ""
            result.add_reason(samples.reason)
            return result
        source, reference = samples.source.open(self.source_reader, source_bytes), None
        source.prior_rounding = pair.prior_rounding
        if samples.reference and self.reference_reader:
            reference = samples.reference.open(self.reference_reader, reference_bytes)
        reason = samples.reason
        if reason and reason.code == ReasonCode.EXTRA_WEIGHT and pair.kind == "bias":
            # AutoGPTQ gives every linear module a bias of zeros.
            reason = reason if source.load_tensors(source.chunks[0])["weight"].data.any() else None
        result.add_reason(reason)
        is_smoothed = self.part.is_smoothed and pair.layer is not None
        is_smoothed &= pair.kind not in ("router bias", "scale")
        is_smoothed &= not _NEVER_SMOOTHED.search(pair.name)
        self.verifier.verify(result, source, reference, is_smoothed=is_smoothed)
        if pair.source and source.weight.tensors != pair.source.weight.tensors:
            note = f"as a matrix with {result.columns:,} columns"
            result.reasons = [
                reason._replace(detail=f"{reason.detail}, {note}") if reason.detail else reason
                for reason in result.reasons
            ]
        return result

    def _prefetch(
        self, reader: WeightReader | None, sides: Iterable[SideSample | None]
    ) -> Iterator[Fetched]:
        if reader is None or reader.location.kind == "folder":
            return (None for _ in sides)
        ranges = (side.list_ranges() if side and not side.is_streamed else {} for side in sides)
        return reader.iter_tensors(ranges, ahead=PREFETCH_SIZE, keep=self.keep_samples)
