import pytest
import torch

from tests.training.tiny import CONFIG, METADATA, Tiny, save, write_configs


@pytest.fixture
def trained():
    torch.manual_seed(1)
    return Tiny(CONFIG, METADATA)


@pytest.fixture
def run(tmp_path, trained):
    directory = tmp_path / "runs" / "tiny"
    write_configs(directory)
    (directory / "train_progress.yaml").write_text("step: 40")
    save(directory / "fsdp2_epoch_2", trained.state_dict())
    return directory
