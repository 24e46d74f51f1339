"""The selections whose loss is measured: each criterion at each of up to three budgets."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal, NamedTuple

from hotslice.calibrate.scores import CRITERIA, ExpertScore, Scores, extract_criterion
from hotslice.errors import HotsliceError
from hotslice.formatting import format_ranges
from hotslice.selection.budgets import ByteBudget, parse_keep, select_by_scores
from hotslice.selection.inventory import Inventory
from hotslice.sizes import format_size

LayerExperts = dict[int, list[int]]
# What stays in the store for the jobs after calibration. `model` includes the selected experts.
Retention = Literal["nothing", "experts", "model"]
# While the criterion is undecided, the store holds up to this multiple of the kept experts.
MAX_RETENTION_FACTOR = 2


class Candidate(NamedTuple):
    keep: str
    field: str


@dataclass(frozen=True)
class SelectionRequest:
    """The config keys that turn scores into a selection. With no `field`, KL chooses one."""

    inventory: Inventory
    keep: int | str
    field: str | None = None
    uniform: bool = False
    skip_layers: Collection[int] = ()

    def __post_init__(self) -> None:
        if self.field not in (None, *ExpertScore.__struct_fields__):
            raise HotsliceError(
                f"`field: {self.field}` is not a criterion of calibration. "
                f"Use one of {', '.join(CRITERIA)}, or remove `field`."
            )
        if unknown := set(self.skip_layers) - self.inventory.experts.keys():
            raise HotsliceError(
                f"In `skip_layers`: layer {format_ranges(unknown)} has no experts. "
                f"The MoE layers are {format_ranges(self.inventory.experts)}."
            )
        self._count_selected(str(self.keep))

    @property
    def needs_all_scores(self) -> bool:
        """A size is spent over all layers, so no layer's selection is known before the last."""
        return isinstance(parse_keep(self.keep), ByteBudget)

    @cached_property
    def candidates(self) -> list[Candidate]:
        fields = dict.fromkeys([*CRITERIA, self.field or CRITERIA[0]])
        return [Candidate(keep, field) for keep in self._list_budgets() for field in fields]

    def select_experts(self, scores: Scores, candidate: Candidate) -> LayerExperts:
        """Skipped layers are absent from the result. A size needs the scores of every layer."""
        values = extract_criterion(scores, candidate.field)
        values = {layer: values[layer] for layer in values.keys() - set(self.skip_layers)}
        if not values:
            return {}
        return select_by_scores(values, candidate.keep, self.inventory, uniform=self.uniform)

    def list_retained_experts(
        self, selections: Iterable[list[int] | None], criterion: str | None
    ) -> list[int]:
        """Return the experts of a layer to leave in the store, given each candidate's."""
        selected = {
            candidate.field: ids or []
            for candidate, ids in zip(self.candidates, selections, strict=True)
            if candidate.keep == str(self.keep)
        }
        if field := self.field or criterion:
            return selected[field]
        union = dict.fromkeys(expert for ids in selected.values() for expert in ids)
        return list(union)[: MAX_RETENTION_FACTOR * max(map(len, selected.values()))]

    def select_placeholder_experts(self, keep: str) -> LayerExperts:
        """Return a selection of the size that `keep` gives, before any score is known."""
        experts = self.inventory.experts
        scores = {n: dict.fromkeys(experts[n], ExpertScore()) for n in self.inventory.main_layers}
        return self.select_experts(scores, Candidate(keep, CRITERIA[0]))

    def _count_selected(self, keep: str) -> float:
        """The mean over the layers."""
        selected = self.select_placeholder_experts(keep)
        if not selected:
            raise HotsliceError("`skip_layers` names every MoE layer. Remove one from it.")
        return sum(map(len, selected.values())) / len(selected)

    def _list_budgets(self) -> list[str]:
        """`keep`, two thirds of it, and a third more, but at most halfway to all experts."""
        keep, budget = str(self.keep), parse_keep(self.keep)
        count = self._count_selected(keep)
        total = max(map(len, self.inventory.experts.values()))
        budgets = {count: keep}
        for factor in (2 / 3, min(4 / 3, (1 + total / count) / 2)):
            if isinstance(budget, ByteBudget):
                options = [format_size(budget.size * factor).replace(" ", "")]
            elif isinstance(budget, Fraction):
                options = [f"{float(budget) * factor * 100:.3g}%"]
            else:  # Router groups admit only some counts.
                side = (
                    range(self.inventory.top_k, budget) if factor < 1 else range(budget + 1, total)
                )
                options = [str(n) for n in sorted(side, key=lambda n: abs(n - count * factor))]
            for option in options:
                with suppress(HotsliceError):
                    if (
                        self.inventory.top_k
                        <= (option_count := self._count_selected(option))
                        < total
                    ):
                        budgets.setdefault(option_count, option)
                    break
        return [budgets[count] for count in sorted(budgets)]
