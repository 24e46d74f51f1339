import json
import sys

import pytest

from hotslice import HotsliceError
from hotslice import load_training_checkpoint as load
from tests.training.tiny import METADATA, Tiny, write_configs, write_tokenizer

pytest.importorskip("transformers")


def set_tokenizer_info(run, **info):
    write_configs(run, metadata=METADATA | {"tokenizer_info": info})


@pytest.mark.parametrize("key", ["name_or_path", "tokenizer_path"])
@pytest.mark.parametrize("path", ["{run}/words", "{run}/words/tokenizer.json", "words"])
def test_the_metadata_names_the_tokenizer(run, key, path):
    write_tokenizer(run / "words", 11)
    set_tokenizer_info(run, **{key: path.format(run=run)})
    loaded = load(run, Tiny)
    assert loaded.tokenizer.encode("w3 w10") == [3, 10]
    assert loaded.info["tokenizer_len"] == 11


def test_the_config_beside_a_tokenizer_file_is_used(run):
    write_tokenizer(run / "words", 9)
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}
    (run / "words/tokenizer_config.json").write_text(json.dumps(config))
    assert load(run, Tiny, tokenizer=run / "words/tokenizer.json").tokenizer.eos_token_id == 2


def test_the_argument_wins_over_a_tokenizer_that_is_gone(run):
    set_tokenizer_info(run, name_or_path=str(run / "gone"))
    with pytest.raises(HotsliceError, match="does not exist"):
        load(run, Tiny)
    tokenizer = write_tokenizer(run / "words", 9)
    loaded = load(run, Tiny, tokenizer=tokenizer)
    assert (loaded.tokenizer, loaded.info["tokenizer_len"]) == (tokenizer, 9)


def test_a_tokenizer_larger_than_the_vocabulary_is_refused(run):
    write_tokenizer(run / "words", 12)
    with pytest.raises(HotsliceError, match="12 tokens, more than the vocab_size of 11"):
        load(run, Tiny, tokenizer=run / "words")


def test_a_tokenizers_own_code_is_not_run(run):
    (run / "words").mkdir()
    (run / "words/custom.py").write_text(f"open({str(run / 'ran')!r}, 'w').close()")
    config = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (run / "words/tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(HotsliceError, match="custom code"):
        load(run, Tiny, tokenizer=run / "words")
    assert not (run / "ran").exists()


def test_transformers_is_needed_only_for_a_named_tokenizer(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert load(run, Tiny).tokenizer is None
    with pytest.raises(HotsliceError, match=r"hotslice\[transformers\]"):
        load(run, Tiny, tokenizer=run)


def test_the_models_vocab_size_counts_where_the_configs_give_none(run, trained):
    write_configs(run, metadata={})
    trained.vocab_size = 11
    fitting, large = write_tokenizer(run / "fitting", 11), write_tokenizer(run / "large", 12)
    assert load(run, lambda *_: trained, tokenizer=fitting).tokenizer is fitting
    with pytest.raises(HotsliceError, match="vocab_size of 11 in the model"):
        load(run, lambda *_: trained, tokenizer=large)


def test_a_tokenizer_with_no_size_is_refused(run):
    with pytest.raises(HotsliceError, match="neither a length"):
        load(run, Tiny, tokenizer=object())
