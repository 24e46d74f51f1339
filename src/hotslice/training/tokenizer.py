"""Find and load a run's tokenizer, without running code that comes with it."""

from pathlib import Path
from typing import Any

from hotslice.errors import HotsliceError
from hotslice.formatting import format_single_line
from hotslice.training.documents import convert_os_errors, get_field
from hotslice.training.run_directory import TRAIN_METADATA

_TOKENIZER_FILE = "tokenizer.json"


@convert_os_errors()
def find_tokenizer_name(metadata: dict[str, Any], config_dir: Path) -> str | None:
    """The path or Hub id in `tokenizer_info`. A relative path may start at the configs."""
    file = config_dir / TRAIN_METADATA
    info = get_field(metadata, "tokenizer_info", dict, file) or {}
    name = get_field(info, "name_or_path", str, file) or get_field(
        info, "tokenizer_path", str, file
    )
    if name and not Path(name).exists() and (config_dir / name).exists():
        return str(config_dir / name)
    return name or None


@convert_os_errors()
def load_tokenizer(name: str) -> Any:
    """Load from a directory, a tokenizer's JSON file or a Hub id."""
    path = Path(name).expanduser()
    if path.name == _TOKENIZER_FILE:
        path = path.parent
    if (path.is_absolute() or name.startswith(".")) and not path.exists():
        raise HotsliceError(f"The tokenizer {name!r} does not exist. Pass another as tokenizer=.")
    try:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast
    except ImportError:
        raise HotsliceError(
            f"The tokenizer {name!r} needs transformers. Install hotslice[transformers], "
            "or pass a tokenizer that is already loaded as tokenizer=."
        ) from None

    # With no config beside it, AutoTokenizer cannot tell which class a tokenizer.json needs.
    has_config = any((path / file).is_file() for file in ("tokenizer_config.json", "config.json"))
    file = path / _TOKENIZER_FILE if path.is_dir() and not has_config else path
    try:
        if file.is_file():
            return PreTrainedTokenizerFast(tokenizer_file=str(file))
        return AutoTokenizer.from_pretrained(str(path), trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise HotsliceError(
            f"The tokenizer {name!r} cannot be loaded "
            f"({format_single_line(error)}). Code that comes with a "
            "tokenizer is never run. Pass another path, or one that you loaded, as tokenizer=."
        ) from None


def count_tokens(tokenizer: Any) -> int:
    """Added tokens included, for a tokenizer from transformers or from tokenizers."""
    if hasattr(tokenizer, "__len__"):
        return len(tokenizer)
    if hasattr(tokenizer, "get_vocab_size"):
        return tokenizer.get_vocab_size()
    raise HotsliceError(
        f"The tokenizer, a {type(tokenizer).__name__}, has neither a length nor get_vocab_size(). "
        "Pass a path, or a tokenizer from transformers or tokenizers, as tokenizer=."
    )
