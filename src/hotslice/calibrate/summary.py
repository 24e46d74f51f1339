"""What a report or a model card may say of a calibration: no path, and none of the text."""

import msgspec

from hotslice.calibrate.quality import Loss
from hotslice.formatting import format_count, format_ranges


class CalibrationSummary(msgspec.Struct, frozen=True, kw_only=True):
    token_count: int
    domain_count: int
    device: str
    dtype: str
    unreached_expert_count: int  # those that no token was routed to
    unscored_mtp_layers: list[int]
    keep: str | None = None
    field: str | None = None  # the criterion of the selection
    is_field_chosen_by_kl: bool = False
    is_inverted: bool = False  # The complement is selected, and `losses` do not describe it.
    losses: dict[str, Loss] = {}  # at `keep`, by criterion; the mean over the held-out domains

    @property
    def loss(self) -> Loss | None:
        """The loss of the selection, if it was measured."""
        return None if self.is_inverted else self.losses.get(self.field or "")

    def format_sentences(self) -> list[str]:
        sentences = [f"Experts were scored on {self.token_count:,} tokens."]
        if self.field and self.is_inverted:
            sentences.append(f"Those that `{self.field}` ranks lowest were selected, by `invert`.")
        elif self.field:
            reason = ", the criterion with the least KL" if self.is_field_chosen_by_kl else ""
            sentences.append(f"They were selected by `{self.field}`{reason}.")
        if loss := self.loss:
            sentences.append(
                f"On {loss.token_count:,} held-out tokens, KL(full ‖ pruned) is {loss.kl:.3g} nats "
                f"per token, perplexity goes from {loss.perplexity_before:.4g} to "
                f"{loss.perplexity_after:.4g}, and top-1 agreement is {loss.top1_agreement:.1%}."
            )
        elif self.field:
            cause = (
                "the selection is inverted" if self.is_inverted else "there was no held-out text"
            )
            sentences.append(f"The loss was not measured, because {cause}.")
        if self.unreached_expert_count:
            count = format_count(self.unreached_expert_count, "expert")
            sentences.append(f"The text did not reach {count}, whose scores are zero.")
        if self.unscored_mtp_layers:
            layers = format_ranges(self.unscored_mtp_layers)
            sentences.append(f"MTP layer {layers} is left out, because transformers cannot run it.")
        return sentences
