"""The README.md of an output model, which users publish.

It names a checkpoint only by its Hub id, because any other location may be private.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count

from hotslice.checkpoint.naming import parse_block
from hotslice.export.model import ExportPlan
from hotslice.export.small_files import EXPERT_MAP
from hotslice.formatting import format_list, format_ranges
from hotslice.sizes import format_size
from hotslice.storage.location import Location

CARD_FILE = "README.md"
MAX_FRONT_MATTER_SIZE = 1 << 20
_UNNAMED = "outside the Hugging Face Hub"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?\n)---", re.DOTALL)
# Only these three values are read, so the untrusted YAML needs no parser.
_LICENSE_FIELD = re.compile(
    r"^(license(?:_name|_link)?):\s+(?:- +|\[ *|>-?\s+)?['\"]?(\w[\w .+:/%#~=?&-]{0,300})",
    re.MULTILINE | re.ASCII,
)
_LICENSE_FILE = re.compile(r"(?:LICEN[CS]E|COPYING|NOTICE)[\w.-]*", re.IGNORECASE | re.ASCII)


def find_free_card_name(names: Collection[str]) -> str:
    """The source may have been made by hotslice too, and then has its own source's card."""
    candidates = (f"README.source{f'-{n}' if n > 1 else ''}.md" for n in count(1))
    return next(name for name in candidates if name not in names)


def build_model_card(
    plan: ExportPlan, source_card: str, file_names: Collection[str], selection: Sequence[str] = ()
) -> bytes:
    """`selection` has the sentences that say how the kept experts were chosen."""
    front_matter = _FRONT_MATTER.match(source_card)
    fields = _LICENSE_FIELD.findall(front_matter[1] if front_matter else "")
    license_fields = {key: value.partition(" #")[0].strip() for key, value in fields}
    locations = [plan.location, *(replaced.location for replaced in plan.replaced)]
    repositories = list(dict.fromkeys(filter(None, map(_get_repository, locations))))
    base_model = repositories[0] if len(repositories) == 1 else repositories
    metadata = {
        **({"base_model": base_model} if base_model else {}),
        **license_fields,
        "tags": ["hotslice", *(["pruned"] if plan.kept else [])],
    }
    title = _get_repository(plan.location) or "a model"
    source = _format_location(plan.location) or f"a checkpoint {_UNNAMED}"
    blocks = [
        "\n".join(["---", *(f"{k}: {json.dumps(v)}" for k, v in metadata.items()), "---"]),
        f"# {'A pruned variant' if plan.kept else 'A variant'} of {title}",
        f"hotslice made this model from {source}. Its weights take "
        f"{format_size(plan.size)}, and the source's take {format_size(plan.source_size)}.",
        *_iter_changes(plan, selection),
        "## Licence",
        " ".join(_iter_license_sentences(plan, license_fields, file_names)),
    ]
    return ("\n\n".join(blocks) + "\n").encode()


def format_module_names(names: Sequence[str]) -> list[str]:
    """Names that differ only in their layer become one, such as `model.layers.{0-3}.self_attn`."""
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    others = []
    for name in names:
        if block := parse_block(name):
            layers[block.tower, block.path].append(block.number)
        else:
            others.append(name)
    for (tower, path), numbers in layers.items():
        indices = f"{{{format_ranges(numbers, 1000)}}}" if numbers[1:] else numbers[0]
        others.append(f"{tower}{indices}.{path}".removesuffix("."))
    return sorted(others)


def _iter_changes(plan: ExportPlan, selection: Sequence[str]) -> Iterator[str]:
    if plan.kept:
        yield "## Pruning"
        sentences = [
            f"Each of {len(plan.kept):,} MoE layers keeps {len(next(iter(plan.kept.values()))):,} "
            f"of its {plan.expert_count:,} routed experts, and the router's entries for those. "
            f"`{EXPERT_MAP}` has their ids in the source. Nothing was trained.",
            *selection,
        ]
        if plan.dropped_mtp:
            sentences.append("The multi-token prediction layers are left out.")
        yield " ".join(sentences)
    if plan.layer_count:
        yield "## Layers"
        yield (
            f"The model has the first {plan.layer_count:,} of {plan.source_layer_count:,} decoder "
            "layers, and no multi-token prediction layer. Expect no useful text from a model that "
            "lacks layers."
        )
    if plan.dtype:
        yield "## Precision"
        yield (
            f"The weights are {plan.dtype}. Quantized weights were decoded, so they keep their "
            "quantization error. Routers that were stored in float32 stay in float32."
        )
    if plan.replaced:
        yield "## Origin of the modules"
        rows = ["| Modules | Checkpoint |", "|---|---|"]
        for number, (location, names) in enumerate(plan.replaced, 1):
            modules = format_list(map(_format_code, format_module_names(names)), 200)
            origin = _format_location(location) or f"Other checkpoint {number}, {_UNNAMED}"
            rows.append(f"| {modules} | {origin} |")
        yield "\n".join([*rows, "| All others | The source |"])


def _iter_license_sentences(
    plan: ExportPlan, fields: dict[str, str], file_names: Collection[str]
) -> Iterator[str]:
    name = fields.get("license_name") or fields.get("license")
    yield f"The source's licence{f', {_format_code(name)},' if name else ''} applies to this model."
    if files := sorted(filter(_LICENSE_FILE.fullmatch, file_names)):
        yield f"See {format_list(map(_format_code, files))}."
    if plan.replaced:
        yield "So do the licences of the other checkpoints that are named above."
    if plan.source_card:
        yield f"The source's own model card is [{plan.source_card}]({plan.source_card})."


def _get_repository(location: Location) -> str | None:
    is_model = location.kind == "hub" and location.hub_path.type_prefix == "models"
    return location.hub_path.repo_id if is_model else None


def _format_location(location: Location) -> str | None:
    if not _get_repository(location):
        return None
    commit = f" at commit `{location.commit}`" if location.commit else ""
    return f"{_format_code(location.address)}{commit}"


def _format_code(text: str) -> str:
    """A code span, without the characters that could end it or its table cell, or start a tag."""
    return f"`{re.sub(r'[^\w .,{}/+-]', '?', text[:1000], flags=re.ASCII)}`"
