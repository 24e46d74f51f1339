"""Parse an assignment of any format into ids, a ranking or scores."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import Ids, ParsedAssignment, Ranking
from hotslice.selection.inventory import Inventory
from hotslice.selection.parsers import binary, documents, names
from hotslice.selection.parsers.candidates import ROOT_FIELD, CandidateField, select_candidate
from hotslice.selection.parsers.names import format_value, has_drop_keyword, split_words
from hotslice.selection.parsers.text_tables import find_text_table_candidates
from hotslice.selection.parsers.trees import find_tree_candidates

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_TORCH_SUFFIXES = (".pt", ".pth")
_TREE_LOADERS = {
    ".json": documents.load_json,
    **dict.fromkeys((".jsonl", ".ndjson"), documents.load_json_lines),
    **dict.fromkeys((".yaml", ".yml"), documents.load_yaml),
    ".parquet": binary.load_parquet,
    **dict.fromkeys((".npy", ".npz"), binary.load_numpy),
    **dict.fromkeys(_TORCH_SUFFIXES, binary.load_torch),
}
# In a file name or a title, these keywords often describe the task and not the listed experts.
_AMBIGUOUS_DROP = frozenset({"prune", "skip", "skipped", "masked"})


def parse_assignment(
    source: Path | Mapping[Any, Any],
    label: str,
    inventory: Inventory,
    *,
    field: str | None,
    invert: bool,
    has_keep: bool,
) -> ParsedAssignment:
    """Parse the candidate that `field` names, or the default one. `label` prefixes errors."""
    path = source if isinstance(source, Path) else Path()
    try:
        candidates = _find_candidates(source, inventory)
        if field is None and path.suffix.lower() in _TORCH_SUFFIXES:
            field = next((each.name for each in candidates if each.name == "reap"), None)
        candidate = select_candidate(candidates, field, invert)
        if candidate.name != ROOT_FIELD:
            label += f", at `{candidate.name}`"
        parsed = candidate.parse()
        if not invert:
            _reject_drop_list(candidate, parsed, path.stem)
        # `keep` is ambiguous for a subset that may be a drop list, or that has scores beside it.
        has_alternative = field is None and any(
            not (each is candidate or each.requires_field or each.is_drop_list)
            for each in candidates
        )
        allows_subset = not (invert or has_alternative)
        if isinstance(parsed, Ids) and _is_ranking(parsed, inventory, has_keep, allows_subset):
            parsed = Ranking(parsed.layers)
        _require_matching_keep(parsed, has_keep, candidates)
    except HotsliceError as error:
        raise HotsliceError(f"{label}: {error}") from None
    except OSError as error:
        raise HotsliceError(f"{label}: {error.strerror}. Make the file readable.") from None
    return parsed


def _find_candidates(
    source: Path | Mapping[Any, Any], inventory: Inventory
) -> list[CandidateField]:
    if not isinstance(source, Path):
        return find_tree_candidates(documents.convert_to_tree(dict(source)), inventory)
    if not source.is_file():
        raise HotsliceError(
            f"there is no file at {source.absolute()}. Set `assignment` to a file, or to `all`."
        )
    suffix = source.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return find_text_table_candidates(source, inventory)
    if suffix in _TREE_LOADERS:
        return find_tree_candidates(_TREE_LOADERS[suffix](source), inventory)
    suffixes = ", ".join([*_TABLE_SUFFIXES, *_TREE_LOADERS])
    raise HotsliceError(f"its format is unknown. Save it as one of: {suffixes}.")


def _is_ranking(ids: Ids, inventory: Inventory, has_keep: bool, allows_subset: bool) -> bool:
    """Return whether the order of `ids` is a rank order, and not that of a sorted set."""
    layers = ids.layers
    if ids.is_unordered or not layers:
        return False
    is_sorted = any(
        all(row == sorted(row, key=key) for row in layers.values()) for key in (int, str)
    )
    if all(len(row) == len(inventory.experts[layer]) for layer, row in layers.items()):
        return has_keep or not is_sorted
    return has_keep and allows_subset and not is_sorted


def _reject_drop_list(candidate: CandidateField, parsed: ParsedAssignment, file_stem: str) -> None:
    if candidate.is_drop_list:
        raise HotsliceError(
            "its name indicates experts to drop. Set `invert: true` to select all the others."
        )
    overrides = split_words(candidate.name) & (names.EXPLICIT_KEEP | names.COLD)
    if overrides or not isinstance(parsed, Ids):
        return
    annotation = candidate.annotation
    for origin, text, edit in (
        ("the text", annotation, "remove that text"),
        ("the file name", file_stem, "rename the file"),
    ):
        # A one-word annotation is a setting, such as `"action": "prune"`, and is unambiguous.
        is_setting = text == annotation and text.isalpha()
        keywords = split_words(text) - (set() if is_setting else _AMBIGUOUS_DROP)
        if has_drop_keyword(" and ".join(keywords)):
            raise HotsliceError(
                f"{origin} {format_value(text.strip())} suggests experts to drop. To keep the "
                f"listed experts as they are, {edit}, or name their key or column `keep`. "
                "To drop them and select all the others, set `invert: true`."
            )


def _require_matching_keep(
    parsed: ParsedAssignment, has_keep: bool, candidates: list[CandidateField]
) -> None:
    if isinstance(parsed, Ids):
        if has_keep:
            raise HotsliceError(
                "it is a final selection, and `keep` applies only to scores and rankings (ids, "
                "best first). Remove `keep`, or point `assignment` and `field` at one of those."
            )
    elif not has_keep:
        if isinstance(parsed, Ranking):
            kind = "a ranking of experts"
            hint = " To select all of them, list the ids in ascending order."
        else:
            kind = "a score for each expert"
            fields = [
                c.name for c in candidates if c.requires_field and "expert" in split_words(c.name)
            ]
            hint = f" To select every row, set `field: {fields[0]}`." if fields else ""
        raise HotsliceError(
            f"it looks like {kind}, not a selection. "
            f'Set `keep` to a count for each layer (8), a share ("30%") or a size ("120GB").{hint}'
        )
