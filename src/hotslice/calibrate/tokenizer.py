"""The checkpoint's tokenizer, loaded without running any of the checkpoint's code."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hotslice.checkpoint.model_config import CONFIG_FILE, ModelConfig, serialize_config
from hotslice.errors import HotsliceError
from hotslice.export.small_files import find_small_files
from hotslice.files import write_bytes
from hotslice.formatting import format_single_line
from hotslice.storage.opening import open_source

_TOKENIZER_FILE = re.compile(r"(?:token|vocab|merges|chat_template|tekken).*(?<!\.py)$")
_REMEDY = "Give `calibration.text` as JSON Lines with `input_ids`, which needs no tokenizer."


def load_tokenizer(model_config: ModelConfig) -> Any:
    from transformers import AutoTokenizer

    location = model_config.location
    files = [file for file in find_small_files(model_config) if _TOKENIZER_FILE.search(file.name)]
    if not files:
        raise HotsliceError(f"{location} has no tokenizer files. {_REMEDY}")
    with tempfile.TemporaryDirectory() as directory, open_source(location) as source:
        write_bytes(Path(directory, CONFIG_FILE), serialize_config(model_config.config))
        for file in files:
            write_bytes(Path(directory, file.name), source.read_file(file.name, file.size) or b"")
        try:
            return AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        except Exception as error:  # Tokenizer libraries raise errors of any type.
            raise HotsliceError(
                f"transformers cannot load the tokenizer of {location} by itself "
                f"({format_single_line(error)}). {_REMEDY}"
            ) from None
