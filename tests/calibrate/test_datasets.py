import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from hotslice.calibrate.datasets import build_dataset, count_tokens
from hotslice.calibrate.tokenizer import load_tokenizer
from hotslice.checkpoint.model_config import ModelConfig
from hotslice.errors import HotsliceError
from hotslice.storage.location import parse_location

BOS, USER, UNKNOWN = 100, 101, 102


@pytest.fixture(scope="module")
def tokenizer():
    """The word `7` is token 7."""
    vocabulary = {str(n): n for n in range(100)} | {"<s>": BOS, "user": USER, "?": UNKNOWN}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    template = "<s>{% for m in messages %} {{ m.role }} {{ m['content'] + ' ' }}{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", chat_template=template
    )


def read_sequences(path, tokenizer, **options):
    options = {"max_tokens": 1000, "sequence_length": 8} | options
    dataset = build_dataset([str(path)], [], load_tokenizer=lambda: tokenizer, **options)
    return sorted(dataset.calibration[str(path)])


def write_records(path, records):
    if path.suffix == ".parquet":
        fields = dict.fromkeys(field for record in records for field in record)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([fields | r for r in records]), path)
    elif path.name == "array.json":
        path.write_text(json.dumps(records, indent=2))
    else:
        content = ("\ufeff" + "\r\n\r\n".join(map(json.dumps, records))).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return str(path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSONL.gz", "a.json", "array.json", "a.parquet"])
def test_records_of_each_kind_are_read(name, tokenizer, tmp_path):
    records = [
        {"text": "1 2 3", "source": "web"},
        {"messages": [{"role": "user", "content": "4 5"}]},
        {"input_ids": list(range(20))},
        {"text": ""},
    ]
    path = write_records(tmp_path / name, records)
    assert read_sequences(path, tokenizer) == [list(range(20)), [BOS, 1, 2, 3], [BOS, USER, 4, 5]]


def test_directory_gives_its_text_files_in_windows(tokenizer, tmp_path):
    files = {
        "a/b/main.py": b"1 2 3 4 5 6 7 8 9",
        "README": b"\xef\xbb\xbf10\r\n11",
        ".git/HEAD": b"20 21",
        ".env": b"22 23",
        "image.png": b"\x89PNG 24",
        "data.bin": b"25 26\0",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    expected = [[BOS, *range(1, 8)], [BOS, 8, 9], [BOS, 10, 11]]
    assert read_sequences(tmp_path, tokenizer) == expected


def test_held_out_text_inside_a_domain_is_not_calibrated_on(tmp_path):
    (tmp_path / "legal").mkdir()
    for token, name in enumerate(["a.jsonl", "b.jsonl", "legal/c.jsonl"]):
        write_records(tmp_path / name, [{"input_ids": [token, token]}])
    held_out = [str(tmp_path / "b.jsonl"), str(tmp_path / "legal")]
    dataset = build_dataset(
        [str(tmp_path)], held_out, max_tokens=100, sequence_length=8, load_tokenizer=lambda: None
    )
    assert list(dataset.calibration.values()) == [[[0, 0]]]
    assert list(dataset.held_out.values()) == [[[1, 1]], [[2, 2]]]


@pytest.mark.parametrize("is_named", [False, True])
def test_text_that_two_paths_share_is_not_held_out(is_named, tmp_path):
    records = [{"input_ids": [n, n]} for n in range(400)]
    small, large = (write_records(tmp_path / f"{n}.jsonl", records[:n]) for n in (100, 400))
    text, held_out = ([small], [large]) if is_named else ([small, large], None)
    dataset = build_dataset(
        text, held_out, max_tokens=1000, sequence_length=8, load_tokenizer=lambda: None
    )
    used, measured = (
        {ids[0] for sequences in domains.values() for ids in sequences}
        for domains in (dataset.calibration, dataset.held_out)
    )
    assert measured and not used & measured
    assert used | measured == set(range(400))


def test_held_out_text_that_is_all_calibration_text_is_refused(tmp_path):
    paths = [write_records(tmp_path / "a.jsonl", [{"input_ids": [n, n]} for n in range(9)])]
    with pytest.raises(HotsliceError, match="cannot measure the loss"):
        build_dataset(paths, paths, max_tokens=100, sequence_length=8, load_tokenizer=lambda: None)


def test_sample_covers_the_whole_file(tokenizer, tmp_path):
    path = write_records(tmp_path / "a.jsonl", [{"input_ids": [n, n]} for n in range(5000)])
    sequences = read_sequences(path, None, max_tokens=200)
    assert len(sequences) == 100
    assert {first // 1000 for first, _ in sequences} == {0, 1, 2, 3, 4}


@settings(max_examples=25)
@given(sizes=st.lists(st.integers(1, 60), min_size=1, max_size=4), share=st.integers(1, 40))
def test_domains_share_the_tokens_evenly(sizes, share, tmp_path_factory):
    directory, max_tokens = tmp_path_factory.mktemp("text"), 4 * share * len(sizes)
    paths = [
        write_records(directory / f"{i}.jsonl", [{"input_ids": [i, n] * 2} for n in range(size)])
        for i, size in enumerate(sizes)
    ]
    dataset = build_dataset(
        paths, None, max_tokens=max_tokens, sequence_length=8, load_tokenizer=lambda: 1 / 0
    )
    assert count_tokens(*dataset.calibration.values(), *dataset.held_out.values()) == min(
        max_tokens, 4 * sum(sizes)
    )
    for path, size in zip(paths, sizes, strict=True):
        used, held_out = dataset.calibration[path], dataset.held_out.get(path, [])
        assert len(used) + len(held_out) >= min(size, share)
        assert abs(len(held_out) - (len(used) + len(held_out)) / 10) < 1
        assert used and not any(ids in used for ids in held_out)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "1"}\n{"text": ', "line 2: expected a record"),
        ("a.jsonl", b'{"prompt": "1"}', "line 1: .*none of these fields"),
        ("a.jsonl", b'{"input_ids": [1, -2]}', "line 1: .*>= 0"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "chat template cannot render"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", b" \n", "gives no sequence"),
        ("a.parquet", b"text", "not a valid Parquet file"),
        ("missing", None, "does not exist"),
    ],
)
def test_bad_text_is_refused_with_its_position(name, content, message, tokenizer, tmp_path):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(HotsliceError, match=message):
        read_sequences(tmp_path / name, tokenizer)


def test_tokenizer_is_fetched_and_its_code_is_not_run(tokenizer, serve, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    marker, path = tmp_path / "imported", tmp_path / "tokenizer_config.json"
    (tmp_path / "tokenization_custom.py").write_text(f"open({str(marker)!r}, 'w')")
    auto_map = {"AutoTokenizer": ["tokenization_custom.Custom", None]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": auto_map}))
    config = ModelConfig(parse_location(serve(tmp_path)), {"model_type": "mixtral"}, {})
    loaded = load_tokenizer(config)
    assert loaded.encode("7 8") == [BOS, 7, 8]
    assert loaded.chat_template == tokenizer.chat_template
    assert not marker.exists()
