"""Trying each likely quantization config on the installed transformers."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from hotslice.checkpoint.layout import MAX_STACKED_EXPERTS
from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
from hotslice.checkpoint.model_config import CONFIG_FILE
from hotslice.errors import HotsliceError
from hotslice.formats.quantization_config import get_inline_settings
from hotslice.formatting import format_count
from hotslice.inspection.candidates import QuantizationCandidate, iter_candidates
from hotslice.inspection.overlay import check_output_directory, create_overlay, remove_overlay
from hotslice.modeling.modules import list_modules
from hotslice.storage.location import parse_location

_INSTALL_HINT = "Install it with `pip install 'hotslice[transformers]'`."


class ProbeResult(NamedTuple):
    candidate: QuantizationCandidate
    overlay: Path | None  # None if the candidate does not work
    detail: str


class Probe:
    def __init__(
        self, directory: Path, output_directory: Path, trust_remote_code: bool = False
    ) -> None:
        if not directory.expanduser().exists():
            raise HotsliceError(f"There is no directory {directory}. Name a downloaded checkpoint.")
        location = parse_location(directory)
        self._directory, self._output_directory = Path(location.address), output_directory
        self._trust_remote_code = trust_remote_code
        check_output_directory(self._directory, output_directory)
        _require_transformers()
        self._metadata = CheckpointMetadata(*read_index_and_headers(location))
        _check_config(self._metadata)
        self.modules = list_modules(self._metadata.layout)

    def iter_results(self) -> Iterator[ProbeResult]:
        """One result per method and format: that of its first config that works, if any does."""
        model_config = self._metadata.model_config
        declared = get_inline_settings(model_config.sections)
        if not declared and model_config.hf_quant_config:
            declared = {
                "quant_method": "modelopt"
            } | model_config.parse_quantization_config().settings
        first, *others = iter_candidates(declared, self.modules)
        creates_directory = not self._output_directory.exists()
        try:
            yield (as_declared := self._try_candidate(first))
            for name in dict.fromkeys(candidate.name for candidate in others):
                configs = [p for p in others if p.name == name and p.settings != first.settings]
                if not configs or (as_declared.overlay and configs[0][:2] == first[:2]):
                    continue
                for candidate in configs:
                    if (result := self._try_candidate(candidate)).overlay:
                        break
                yield result
        finally:
            if (
                creates_directory
                and self._output_directory.is_dir()
                and not any(self._output_directory.iterdir())
            ):
                self._output_directory.rmdir()

    def _try_candidate(self, candidate: QuantizationCandidate) -> ProbeResult:
        from hotslice.inspection.load_validator import IncompatibleConfigError

        path, result = self._output_directory / candidate.name, None
        create_overlay(self._directory, self._metadata.model_config.config, candidate, path)
        try:
            with _suppress_output():
                result = ProbeResult(candidate, path, self._validate_overlay(candidate, path))
        except IncompatibleConfigError as cause:
            return ProbeResult(candidate, None, str(cause))
        finally:
            if result is None:
                remove_overlay(self._directory, path)
        return result

    def _validate_overlay(self, candidate: QuantizationCandidate, overlay: Path) -> str:
        from hotslice.inspection.load_validator import IncompatibleConfigError, LoadValidator
        from hotslice.modeling.meta_model import QUANTIZATION_METHODS, MetaModel, summarize_error

        if candidate.settings and candidate.method not in QUANTIZATION_METHODS:
            if any(module.comparison.is_quantized for module in self.modules):
                raise IncompatibleConfigError(
                    "transformers does not know this method, and would ignore the scales"
                )
            raise IncompatibleConfigError("transformers does not know this method")
        try:
            meta_model = MetaModel(overlay, self._trust_remote_code)
        except Exception as error:  # Any error from the library is the result.
            if "trust_remote_code" in str(error) and not self._trust_remote_code:
                raise HotsliceError(
                    f"{self._directory} needs its own Python code to build the model. Read that "
                    "code, and if you trust it, add --trust-remote-code."
                ) from None
            raise IncompatibleConfigError(
                f"cannot build the model: {summarize_error(error)}"
            ) from None
        validator = LoadValidator(meta_model, self._metadata, self.modules)
        validator.validate()
        counts = {
            "values are right": validator.compared_count,
            "values not compared": validator.uncompared_count,
        }
        details = [f"{k} in {format_count(n, 'kind')} of module" for k, n in counts.items() if n]
        return "; ".join(["names and shapes fit", *details])


def describe_libraries() -> dict[str, str]:
    """Each library's version, and the methods or formats that it knows."""
    from hotslice.modeling.meta_model import QUANTIZATION_METHODS

    methods = ", ".join(QUANTIZATION_METHODS)
    libraries = {
        f"torch {version('torch')}": "",
        f"transformers {version('transformers')}": f"quant_method: {methods}",
    }
    if not find_spec("compressed_tensors"):
        return libraries | {
            "compressed-tensors": f"missing, so its formats cannot work. {_INSTALL_HINT}"
        }
    from compressed_tensors import CompressionFormat

    formats = ", ".join(sorted(member.value for member in CompressionFormat))
    return libraries | {f"compressed-tensors {version('compressed-tensors')}": f"format: {formats}"}


def _require_transformers() -> None:
    if not find_spec("transformers"):
        raise HotsliceError(f"probe needs transformers, which is not installed. {_INSTALL_HINT}")
    try:
        import hotslice.modeling.meta_model  # noqa: F401
    except ImportError as error:
        raise HotsliceError(
            f"probe cannot use the installed transformers ({error}). "
            "Upgrade it with `pip install -U transformers`."
        ) from None


def _check_config(metadata: CheckpointMetadata) -> None:
    model_config = metadata.model_config
    if not model_config.config:
        raise HotsliceError(
            f"{metadata.location} has no {CONFIG_FILE}, without which transformers builds no "
            "model. Copy it from the original checkpoint."
        )
    # Building takes time per layer, even on the meta device.
    experts = model_config.expert_count or 0
    if metadata.layout.layer_count > len(metadata.tensors) or experts > MAX_STACKED_EXPERTS:
        raise HotsliceError(
            f"{CONFIG_FILE} in {metadata.location} declares far more layers or experts than are "
            "stored. Name a whole checkpoint."
        )


@contextmanager
def _suppress_output() -> Iterator[None]:
    """The libraries' progress bars and warnings would break up the table."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with redirect_stderr(sink), redirect_stdout(sink), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
