"""`hotslice probe`: find a quantization config with which transformers loads a checkpoint."""

import os
import textwrap
from pathlib import Path

from cyclopts import App

from hotslice.errors import HotsliceError, escape_unprintable

_ROW_FORMAT = "{:<20}{:<23}{:<10}{:<8}{}"
_MAX_DETAIL_LENGTH = 400


probe = App(name="probe", help_epilogue="Example:\n  hotslice probe ./model-NVFP4")


@probe.default
def probe_checkpoint(
    directory: Path, /, *, out: Path | None = None, trust_remote_code: bool = False
) -> None:
    """Find a config with which transformers loads a checkpoint.

    Args:
        directory: A local checkpoint. It is not modified.
        out: Where overlays are written. The default is overlays/NAME.
        trust_remote_code: Run the checkpoint's own Python code.
    """
    from hotslice.inspection.inspection import truncate_text
    from hotslice.inspection.probe import Probe, describe_libraries

    os.environ["COMPRESSED_TENSORS_LOG_DISABLED"] = "true"
    if not trust_remote_code:
        os.environ["HF_HUB_OFFLINE"] = "1"  # Some quantizers and models fetch kernels.
    output_directory = out or Path("overlays", directory.resolve().name)
    prober = Probe(directory, output_directory, trust_remote_code)

    for library, description in describe_libraries().items():
        print(
            textwrap.fill(
                f"{library}  {description}", 100, subsequent_indent="    ", break_on_hyphens=False
            )
        )
    print(
        "\n" + _ROW_FORMAT.format("quant_method", "format", "config", "result", "detail"),
        flush=True,
    )
    overlays = []
    for candidate, overlay, detail in prober.iter_results():
        names = (truncate_text(name or "-", 40) for name in (candidate.method, candidate.format))
        result = "works" if overlay else "fails"
        print(
            _ROW_FORMAT.format(
                *names, candidate.origin, result, truncate_text(detail, _MAX_DETAIL_LENGTH)
            ),
            flush=True,
        )
        overlays += [overlay] if overlay else []
    if not overlays:
        raise HotsliceError(
            "No pair works: the installed transformers cannot load this checkpoint as it is "
            "stored. Use the engine that it was made for, or read its weights with "
            "hotslice.Checkpoint."
        )
    print(
        "\nGive `from_pretrained` this directory" + (", or any of them:" if overlays[1:] else ":")
    )
    print("\n".join(f"  {escape_unprintable(str(overlay))}" for overlay in overlays))
