"""Reading the user's text: files and directories of text, JSON Lines and Parquet."""

import gzip
import io
import logging
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Annotated, Any

import msgspec

from hotslice.errors import HotsliceError
from hotslice.formatting import format_count, format_single_line

log = logging.getLogger(__name__)

MAX_RECORD_SIZE = 64 << 20
_FIELDS = ("input_ids", "messages", "text")
_JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")


class Document(msgspec.Struct):
    """One record. The first field that it has is used."""

    input_ids: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]] | None = None
    messages: list[dict[str, Any]] | None = None
    text: str | None = None
    tools: Any = None


def list_files(path: Path, excluded: Collection[Path] = ()) -> list[Path]:
    """Return `path`, or the files below it, except hidden and `excluded` files and directories."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise HotsliceError(f"The text {path} does not exist. Give a file or a directory.")
    files = []
    for directory, directory_names, file_names in path.resolve().walk():
        for names in (directory_names, file_names):
            names[:] = [n for n in names if n[0] != "." and directory / n not in excluded]
        files += [directory / name for name in file_names]
    return sorted(file for file in files if file.is_file())


def read_documents(
    path: Path, chunk_size: int, excluded: Collection[Path] = ()
) -> Iterator[Document]:
    """Yield the documents of a domain. Text is split into chunks of `chunk_size` characters."""
    skipped = []
    for file in list_files(path, excluded):
        suffix = Path(file.name.lower().removesuffix(".gz")).suffix
        try:
            if suffix == ".parquet":
                yield from _split_records(file, _read_parquet(file), chunk_size)
            elif suffix in _JSON_LINES_SUFFIXES:
                yield from _split_records(file, _read_json_lines(file), chunk_size)
            elif suffix == ".json" and file == path:  # In a directory, it is source code.
                yield from _split_records(file, _read_json(file), chunk_size)
            else:
                with _open_text(file) as stream:
                    yield from _split_text(stream, chunk_size)
        except (UnicodeError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            if file == path or suffix in _JSON_LINES_SUFFIXES:
                raise HotsliceError(
                    f"{file} is not UTF-8 text ({format_single_line(error)}). Convert it to UTF-8."
                ) from None
            skipped.append(file)
    if skipped:
        count = format_count(len(skipped), "file")
        log.warning("skipped %s without UTF-8 text, such as %r", count, str(skipped[0]))


def _open_text(file: Path) -> IO[str]:
    if file.suffix.lower() == ".gz":
        return gzip.open(file, "rt", encoding="utf-8-sig")
    return file.open(encoding="utf-8-sig")


def _split_text(stream: IO[str], chunk_size: int) -> Iterator[Document]:
    while text := stream.read(chunk_size):
        if "\0" in text:
            raise UnicodeError("it contains NUL characters")
        text += stream.readline(chunk_size)
        if not text.isspace():
            yield Document(text=text)


def _split_records(
    file: Path, records: Iterator[tuple[str, Any]], chunk_size: int
) -> Iterator[Document]:
    for position, record in records:
        try:
            is_json = isinstance(record, str | msgspec.Raw)
            document = msgspec.convert(msgspec.json.decode(record) if is_json else record, Document)
            if all(getattr(document, field) is None for field in _FIELDS):
                raise msgspec.ValidationError("the record has none of these fields")
        except (msgspec.DecodeError, RecursionError) as error:
            raise HotsliceError(
                f"{file}, {position}: expected a record with `text`, `messages` or `input_ids` "
                f"({format_single_line(error)}). Correct the record, or rename its field."
            ) from None
        if document.input_ids or document.messages:
            yield document
        elif document.text:
            yield from _split_text(io.StringIO(document.text.replace("\0", "")), chunk_size)


def _read_json(file: Path) -> Iterator[tuple[str, Any]]:
    """A `.json` data set is an array of records, or JSON Lines."""
    with _open_text(file) as stream:
        content = stream.read(MAX_RECORD_SIZE)
    if not content.lstrip().startswith("["):
        return _read_json_lines(file)
    try:
        records = msgspec.json.decode(content, type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise HotsliceError(
            f"{file} is not a JSON array of up to {MAX_RECORD_SIZE:,} characters "
            f"({format_single_line(error)}). Convert it to JSON Lines."
        ) from None
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _read_json_lines(file: Path) -> Iterator[tuple[str, str]]:
    with _open_text(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_RECORD_SIZE), ""), 1):
            if len(line) == MAX_RECORD_SIZE:
                raise HotsliceError(
                    f"{file}, line {number}: the record exceeds the limit of "
                    f"{MAX_RECORD_SIZE:,} characters. Split it."
                )
            if not line.isspace():
                yield f"line {number}", line


def _read_parquet(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            columns = [name for name in table.schema_arrow.names if name in (*_FIELDS, "tools")]
            batches = table.iter_batches(1024, columns=columns)
            records = (record for batch in batches for record in batch.to_pylist())
            if not set(columns) & set(_FIELDS):
                raise HotsliceError(
                    f"{file} has no column `text`, `messages` or `input_ids`. Rename its column."
                )
            for number, record in enumerate(records, 1):
                if any(record.get(field) for field in _FIELDS):
                    yield f"row {number}", record
    except pyarrow.ArrowException as error:
        raise HotsliceError(
            f"{file} is not a valid Parquet file ({format_single_line(error)}). Replace it."
        ) from None
