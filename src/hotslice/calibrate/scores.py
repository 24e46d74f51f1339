"""The criteria by which experts are ranked, and scores.tsv."""

from collections.abc import Mapping

import msgspec

from hotslice.files import encode_table

# In order of preference, which decides when no held-out text can.
CRITERIA = ("energy", "reap", "token_count", "gate_sum")


class ExpertScore(msgspec.Struct, frozen=True):
    """With g the router's weight for a token, and f the expert's output."""

    token_count: int = 0
    gate_sum: float = 0.0  # the sum of g
    reap: float = 0.0  # the mean of g‖f‖
    energy: float = 0.0  # the sum of (g‖f‖)²
    max_norm: float = 0.0  # the maximum of g‖f‖


Scores = dict[int, dict[int, ExpertScore]]  # by layer and expert id


def extract_criterion(
    scores: Mapping[int, Mapping[int, ExpertScore]], criterion: str
) -> dict[int, dict[int, float]]:
    return {
        layer: {expert: getattr(score, criterion) for expert, score in experts.items()}
        for layer, experts in scores.items()
    }


def encode_scores(scores: Scores) -> bytes:
    rows = (
        (layer, expert, *msgspec.structs.astuple(score))
        for layer, experts in sorted(scores.items())
        for expert, score in sorted(experts.items())
    )
    return encode_table(("layer", "expert", *ExpertScore.__struct_fields__), rows)
