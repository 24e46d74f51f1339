"""The fields of a file that could be the assignment, and the choice among them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hotslice.errors import HotsliceError
from hotslice.selection.assignment import ParsedAssignment
from hotslice.selection.parsers import names
from hotslice.selection.parsers.names import format_names, has_drop_keyword, split_words

ROOT_FIELD = "."
IDS_HINT = 'Write the expert ids of each layer, as in {"3": [0, 17, 42]}.'


@dataclass(frozen=True)
class CandidateField:
    """A nested entry or a column. Only the selected one is parsed, so only it must be valid.

    Attributes:
        name: The dotted path that `field` matches.
        is_unambiguous: Its structure identifies it, regardless of its name.
        requires_field: It is selected only if `field` names it, or there is no other candidate.
        annotation: Adjacent text that may mark it as a drop list, such as a table's title.
    """

    name: str
    parse: Callable[[], ParsedAssignment]
    is_unambiguous: bool = False
    requires_field: bool = False
    annotation: str = ""

    @property
    def is_drop_list(self) -> bool:
        """The innermost key with a keep or drop keyword decides: `pruned.kept` is a keep list."""
        for key in reversed(self.name.split(".")):
            if has_drop_keyword(key):
                return True
            if names.has_keep_keyword(key) and split_words(key) & names.EXPLICIT_KEEP:
                return False
        return False


def make_invalid_candidate(name: str, message: str, *, is_blocking: bool = False) -> CandidateField:
    """Return a candidate whose parser raises `message`.

    A blocking candidate competes with the valid ones, so that it is never ignored silently.
    Any other is reported only if the file has no valid candidate.
    """

    def raise_error() -> ParsedAssignment:
        raise HotsliceError(message)

    return CandidateField(name, raise_error, is_blocking, requires_field=not is_blocking)


def select_candidate(
    candidates: Sequence[CandidateField], field: str | None, invert: bool
) -> CandidateField:
    if not candidates:
        raise HotsliceError(f"it has no layers with experts. {IDS_HINT}")
    if field is not None:
        return _find_by_field(candidates, field)
    eligible = [each for each in candidates if not each.requires_field]
    if not eligible:
        return max(candidates, key=lambda each: bool(split_words(each.name) & names.DEVICE))
    keep_lists = [each for each in eligible if names.has_keep_keyword(each.name)]
    drop_lists = [each for each in eligible if each.is_drop_list]
    # A flag such as `enabled` may exclude experts that the keep list has.
    has_other_flag = any(
        each not in keep_lists and names.is_flag_name(each.name.rpartition(".")[2])
        for each in eligible
    )
    if len(keep_lists) == 1 and not has_other_flag:
        return keep_lists[0]
    if not keep_lists and len(drop_lists) == 1 and (invert or len(eligible) == 1):
        return drop_lists[0]
    if len(eligible) == 1 and _is_default(eligible[0]):
        return eligible[0]
    raise HotsliceError(
        "it does not specify which experts or scores to use. "
        f"Set `field` to one of: {format_names(each.name for each in eligible)}."
    )


def _is_default(candidate: CandidateField) -> bool:
    keywords = split_words(candidate.name) - names.STOP_WORDS
    if keywords & names.COLD:
        return False
    is_known = bool(keywords & (names.SCORE | names.RANK | names.BITS))
    return candidate.is_unambiguous or not keywords or is_known


def _find_by_field(candidates: Sequence[CandidateField], field: str) -> CandidateField:
    """Return the candidate whose path equals `field`, or else ends with it or contains it."""
    pattern = f".{field.strip().lower()}."
    for is_match in (str.__eq__, str.endswith, str.__contains__):
        matches = [each for each in candidates if is_match(f".{each.name.lower()}.", pattern)]
        matches = [each for each in matches if not each.requires_field] or matches
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise HotsliceError(
                f"`field: {field}` matches several entries. "
                f"Set it to one of: {format_names(each.name for each in matches)}."
            )
    choices = [each.name for each in candidates if not each.requires_field]
    remedy = f"Set it to one of: {format_names(choices)}."
    raise HotsliceError(
        f"`field: {field}` names no entry or column of experts or scores. "
        + ("Remove `field`." if choices in ([], [ROOT_FIELD]) else remedy)
    )
