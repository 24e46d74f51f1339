"""Keywords and scalar parsers for the keys, column names and cells of an assignment."""

import math
import re
import reprlib
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.formatting import format_list
from hotslice.selection.inventory import Inventory


def _make_keywords(text: str) -> frozenset[str]:
    return frozenset(text.split())


KEEP = _make_keywords("keep keeps kept keeplist hot hottest retain retained selected")
# Experts can also be "selected" for removal, so that keyword does not override a drop keyword.
EXPLICIT_KEEP = KEEP - {"selected"}
DROP = _make_keywords(
    "drop drops dropped droplist prune pruned remove removed removal delete deleted discard "
    "discarded exclude excluded evict evicted skip skipped ban banned disable disabled masked "
    "reject rejected omit omitted blacklist blocklist denylist unused inactive dead"
)
COLD = _make_keywords("cold coldest")
COUNT = _make_keywords("count counts cnt hits")
SCORE = COUNT | _make_keywords(
    "score scores freq frequency frequencies sal saliency importance usage mass weight weights "
    "prob probability hotness reap energy"
)
RANK = _make_keywords("rank ranks ranked ranking rankings order")
BITS = _make_keywords("bit bits bitwidth bitwidths bpw precision")
DEVICE = _make_keywords("device devices gpu gpus placement physical")
FREE_TEXT = _make_keywords(
    "note notes comment comments remark remarks description reason name module id date timestamp"
)
LABEL = _make_keywords("tier label action status decision")
_FLAG = _make_keywords("use used include included enable enabled active select fetch flag")
_EVENT = _make_keywords("pos position token step sample batch iter iteration")
_INDEX = _make_keywords("id ids idx index indexes indices no number numbers name names")
_LAYER_QUALIFIERS = _make_keywords("routed moe expert sparse target profiled row list order")
# Words that describe the structure of a list, and not its meaning.
STOP_WORDS = _make_keywords(
    "topk routed expert experts layer layers moe id ids idx index indices list by per no to"
)
NEGATION = _make_keywords("not non no never dont least")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NEGATED_DROP = re.compile(rf"\b(?:not|non|never|dont) (?:to )?({'|'.join(DROP)})\b")
_LAYER = re.compile(
    r"(?P<prefix>(?:[a-z_]+\.)*)(?:layers?|blocks?|blk|[hl])[._ -]?(?P<number>\d{1,9})"
    r"(?:\.[a-z_]+)*",
    re.IGNORECASE,
)
_EXPERT = re.compile(r"(?:experts?|e)[._ -]?(\d{1,9})", re.IGNORECASE)
_INTEGER = re.compile(r"[+-]?\d{1,18}")
_DECIMAL = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?", re.IGNORECASE)
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}
_SHORT_REPR = reprlib.Repr()
_SHORT_REPR.maxstring, _SHORT_REPR.maxlevel = 60, 2


def split_words(name: str) -> set[str]:
    """Split a name such as `hot_experts` or `keepList`. `not_pruned` is one word."""
    text = " ".join(_WORD.findall(name)).lower()
    return set(_NEGATED_DROP.sub(r"un\1", text).split())


def has_drop_keyword(name: str) -> bool:
    keywords = split_words(name)
    return bool(keywords & DROP or (keywords & KEEP and keywords & NEGATION))


def has_keep_keyword(name: str) -> bool:
    keywords = split_words(name)
    return bool(keywords & KEEP) and not keywords & (SCORE | COLD) and not has_drop_keyword(name)


def is_score_name(name: str) -> bool:
    """Return whether `name` denotes scores. `top_by_count` mentions a score, but lists ids."""
    keywords = split_words(name)
    return bool(keywords & SCORE) and not keywords & (RANK | KEEP | DROP | {"top", "sorted", "ids"})


def is_count_name(name: str) -> bool:
    keywords = split_words(name)
    return bool(keywords & (COUNT | {"tokens", "activations"})) or keywords in ({"n"}, {"num"})


def is_flag_name(name: str) -> bool:
    keywords = split_words(name) - STOP_WORDS - {"is"}
    return bool(keywords) and keywords <= _FLAG | KEEP


def is_event_name(name: str) -> bool:
    """Return whether `name` denotes the token or step of a record in a routing trace."""
    keywords = split_words(name) - {"id", "idx", "index"}
    return bool(keywords) and keywords <= _EVENT


def is_layer_list_name(name: str) -> bool:
    keywords = split_words(name) - _INDEX - _LAYER_QUALIFIERS - KEEP
    return keywords in ({"layer"}, {"layers"}) and not is_layer(name)


@lru_cache(maxsize=1024)
def is_layer_column(name: str) -> bool:
    return split_words(name) - _INDEX == {"layer"} and not is_layer(name)


def is_layer(label: str) -> bool:
    return parse_integer(label) is not None or bool(_LAYER.fullmatch(label.strip()))


def is_expert(label: str) -> bool:
    return parse_integer(label) is not None or bool(_EXPERT.fullmatch(label.strip()))


def parse_layer(label: str, inventory: Inventory) -> int:
    if (layer := parse_integer(label)) is not None:
        return layer
    match = _LAYER.fullmatch(label.strip())
    if not match:
        raise HotsliceError(
            f"{format_value(label)} is not a layer. Write one as 3, layer_3 or model.layers.3.mlp."
        )
    layer = int(match["number"])
    if "mtp" not in split_words(match["prefix"]):
        return layer
    if not inventory.mtp_layers:
        raise HotsliceError(f"the checkpoint has no MTP experts. Remove {format_value(label)}.")
    return layer + (inventory.layer_count or min(inventory.mtp_layers))


def parse_expert(label: str) -> int:
    if (expert := parse_integer(label)) is not None:
        return expert
    match = _EXPERT.fullmatch(label.strip())
    if not match:
        raise HotsliceError(f"{format_value(label)} is not an expert id. Write an integer.")
    return int(match[1])


def parse_number(value: Any) -> float | None:
    """Parse a finite number or a boolean, preserving its type. Return None for anything else."""
    if isinstance(value, str):
        text = value.strip()
        if _INTEGER.fullmatch(text):
            return int(text)
        value = float(text) if _DECIMAL.fullmatch(text) else _FLAGS.get(text.lower())
    if isinstance(value, int):
        return value if value.bit_length() < 1000 else None
    return value if isinstance(value, float) and math.isfinite(value) else None


def parse_integer(text: str) -> int | None:
    """Parse an integer, also in a spreadsheet's notation: 3.0 or 3E+00."""
    number = parse_number(text)
    if number is None or isinstance(number, bool) or abs(number) >= 1e9 or number % 1:
        return None
    return int(number)


def format_value(value: Any) -> str:
    """Quote a value from the file, truncated for an error message."""
    return "an empty value" if value is None or value == "" else _SHORT_REPR.repr(value)


def format_names(names: Iterable[str]) -> str:
    return format_list((f"`{name[:80]}`" for name in names), 12)
