import json
import shutil

import pytest

from hotslice import HotsliceError
from hotslice import load_training_checkpoint as load
from tests.training.tiny import CONFIG, METADATA, Tiny, has_same_state, save, write_configs


def write_json_file(directory, name, **values):
    (directory / name).write_text(json.dumps(values, default=str))


def test_a_run_directory_describes_itself(run):
    loaded = load(run, Tiny)
    assert json.loads(json.dumps(loaded.info)) | {"provenance": None} == {
        "epoch": 2,
        "step": 40,
        "run_name": "tiny",
        "max_seq_len": 16,
        "path": str(run),
        "weights_dir": str(run / "fsdp2_epoch_2"),
        "config_dir": str(run),
        "fwd_bwd_dtype": "bf16",
        "param_dtype": "bfloat16",
        "saved_dtypes": ["float32"],
        "tokenizer_path": None,
        "tokenizer_len": None,
        "unused_keys": [],
        "num_params": 66 + 2 * (63 + 60 + 1),
        "provenance": None,
    }
    assert (loaded.config, loaded.tokenizer, loaded.model.training) == (CONFIG, None, False)


def test_the_default_epoch_is_the_highest_all_digit_one(run, trained):
    later = Tiny(CONFIG, METADATA)
    save(run / "fsdp2_epoch_10", later.state_dict())
    for name in ("fsdp2_epoch_11.model_only", "fsdp2_epoch_old_12", "fsdp2_epoch_²"):
        (run / name).mkdir()
    assert has_same_state(load(run, Tiny, param_dtype="fp32").model, later)
    assert has_same_state(load(run, Tiny, param_dtype="fp32", epoch=2).model, trained)
    with pytest.raises(HotsliceError, match=r"no epoch 11.*\[2, 10\]"):
        load(run, Tiny, epoch=11)


def test_an_unfinished_latest_epoch_is_not_skipped(run):
    (run / "fsdp2_epoch_3").mkdir()
    with pytest.raises(HotsliceError, match=r"fsdp2_epoch_3 has no \.metadata"):
        load(run, Tiny)


def test_a_bare_checkpoint_has_empty_configs(tmp_path, trained):
    seen = []
    bare = save(tmp_path / "bare", trained.state_dict())
    loaded = load(bare, lambda *configs: seen.extend(configs) or Tiny(CONFIG, METADATA))
    assert seen == [{}, {}]
    assert has_same_state(loaded.model, trained)
    assert [loaded.info[key] for key in ("epoch", "step", "config_dir")] == [None] * 3
    with pytest.raises(HotsliceError, match="single checkpoint"):
        load(bare, Tiny, epoch=1)


def test_an_epoch_directory_belongs_to_its_run_even_as_a_link(run, tmp_path):
    (run / "fsdp2_epoch_2").rename(tmp_path / "scratch")
    (run / "fsdp2_epoch_2").symlink_to(tmp_path / "scratch")
    info = load(run / "fsdp2_epoch_2", Tiny).info
    assert (info["epoch"], info["step"], info["config_dir"]) == (2, 40, str(run))


@pytest.mark.parametrize("relative", [False, True])
def test_an_archive_takes_only_the_configs_from_its_source(run, tmp_path, relative):
    archive = tmp_path / "archive"
    shutil.copytree(run / "fsdp2_epoch_2", archive / "fsdp2_epoch_0")
    write_json_file(archive, "final_meta.json", source="../runs/tiny" if relative else run, step=7)
    info = load(archive, Tiny).info
    assert (info["epoch"], info["step"], info["config_dir"]) == (0, 7, str(run))

    moved = run.rename(tmp_path / "moved")
    with pytest.raises(HotsliceError, match="config_dir="):
        load(archive, Tiny)
    assert load(archive, Tiny, config_dir=moved).info["config_dir"] == str(moved)


def test_config_dir_wins_and_has_no_fallback(run, tmp_path):
    with pytest.raises(HotsliceError, match="not both in"):
        load(run, Tiny, config_dir=tmp_path)
    write_configs(tmp_path, CONFIG | {"run_name": "other"})
    assert load(run, Tiny, config_dir=tmp_path).info["run_name"] == "other"


def test_the_step_files_rank_final_then_snapshot_then_progress(run, tmp_path):
    write_json_file(run, "snapshot_meta.json", step=30, source_checkpoint_path=tmp_path)
    write_json_file(run, "final_meta.json", source=run)
    assert load(run, Tiny).info["step"] == 30
    write_json_file(run, "final_meta.json", step=0)
    assert load(run, Tiny).info["step"] == 0


def test_a_snapshot_of_itself_must_agree_with_its_progress(run, tmp_path):
    (tmp_path / "link").symlink_to(run)
    write_json_file(run, "snapshot_meta.json", step=40, source_checkpoint_path=tmp_path / "link")
    assert load(run, Tiny).info["step"] == 40
    (run / "train_progress.yaml").write_text("step: 50")
    with pytest.raises(HotsliceError, match=r"step 40.*step 50"):
        load(run, Tiny)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: (run / "train_progress.yaml").write_text("step: 41"), "from 40 to 41"),
        (lambda run: (run / "fsdp2_epoch_2/__0_0.distcp").write_bytes(b""), "changed during"),
        (lambda run: shutil.rmtree(run / "fsdp2_epoch_2"), "changed during"),
    ],
)
def test_a_run_that_moves_during_the_load_is_refused(run, change, message):
    def build(config, metadata):
        change(run)
        return Tiny(config, metadata)

    with pytest.raises(HotsliceError, match=message):
        load(run, build)


@pytest.mark.parametrize(("name", "message"), [("absent", "not a directory"), (".", "neither")])
def test_other_paths_are_refused(tmp_path, name, message):
    with pytest.raises(HotsliceError, match=message):
        load(tmp_path / name, Tiny)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("all_config.yaml", "a: !!python/object/apply:os.getcwd []"),
        ("all_config.yaml", "- a list"),
        ("all_config.yaml", "[" * 1000),
        ("all_config.yaml", "a: &0 []\n" + "".join(f"a: &{n + 1} [*{n}]\n" for n in range(2000))),
        ("final_meta.json", '{"a": ' + "[" * 100_000 + "]" * 100_000 + "}"),
        ("all_config.yaml", "#" * 4_000_001),
        ("train_metadata.yaml", "vocab_size: many"),
        ("train_metadata.yaml", "tokenizer_info: 3"),
        ("train_progress.yaml", "step: true"),
        ("final_meta.json", '{"step": '),
    ],
    ids=range(10),
)
def test_a_bad_document_is_named(run, name, text):
    (run / name).write_text(text)
    with pytest.raises(HotsliceError, match=name):
        load(run, Tiny)


def test_yaml_tuples_and_deep_merges_load(run):
    merges = [f"m{i + 1}: &m{i + 1} {{<<: [*m{i}, *m{i}]}}" for i in range(40)]
    with (run / "all_config.yaml").open("a") as file:
        file.write("\n".join(["betas: !!python/tuple [1, 2]", "m0: &m0 {a: 1}", *merges]))
    config = load(run, Tiny).config
    assert (config["betas"], config["m40"]) == ((1, 2), {"a": 1})


@pytest.mark.parametrize("name", ["fsdp2_epoch_1.model_only", "best"])
def test_another_save_in_a_run_has_its_configs_but_not_its_step(run, trained, name):
    info = load(save(run / name, trained.state_dict()), Tiny, env=None).info
    assert (info["epoch"], info["step"], info["config_dir"]) == (None, None, str(run))
