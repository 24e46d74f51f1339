import pytest
import torch

from hotslice import HotsliceError, load_training_checkpoint
from tests.ranks import run_two_ranks
from tests.training.tiny import TOKENS, Tiny, write_configs


def test_two_real_ranks_load_to_the_same_logits(tmp_path):
    run = tmp_path / "run"
    write_configs(run)
    run_two_ranks("tests.training.train_rank", run)

    loaded = load_training_checkpoint(run, Tiny, param_dtype="fp32")
    assert torch.equal(loaded.model(TOKENS), torch.load(tmp_path / "logits0.pt"))
    assert loaded.info["unused_keys"] == []
    assert not torch.distributed.is_initialized()

    (run / "fsdp2_epoch_2" / "__1_0.distcp").unlink()
    with pytest.raises(HotsliceError, match=r"__1_0\.distcp is missing"):
        load_training_checkpoint(run, Tiny)
