"""The text of the calibration benchmarks: Python's standard library, and its manual."""

import json
import random
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQUENCE_LENGTH = 512


def download_model(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"]))


def sample_sequences(model: Path, count: int) -> list[list[int]]:
    """Return one window from each of `count` modules, in a fixed order."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    documents = sorted({path.read_text() for path in modules})
    generator = random.Random(0)
    generator.shuffle(documents)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    sequences: list[list[int]] = []
    for document in documents:
        ids = tokenizer.encode(document[:40_000]).ids
        if len(ids) >= SEQUENCE_LENGTH:
            start = generator.randrange(len(ids) - SEQUENCE_LENGTH + 1)
            sequences.append(ids[start : start + SEQUENCE_LENGTH])
        if len(sequences) == count:
            return sequences
    raise ValueError(f"the library gives only {len(sequences)} sequences, and `count` is {count}")


def write_sequences(path: Path, sequences: list[list[int]]) -> Path:
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in sequences))
    return path


def write_text_directories(directory: Path) -> None:
    """Write `code/`, `held-out-code/` with every tenth module instead, and `held-out-prose/`."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    files = {f"held-out-prose/{name}.txt": text for name, text in topics.items()}
    for index, path in enumerate(modules):
        files[f"{'code' if index % 10 else 'held-out-code'}/{path.name}"] = path.read_text()
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
