"""One of two ranks that check a sharded model: python -m tests.live.shard_rank RANK DIRECTORY"""

import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from hotslice import WeightChecker
from hotslice.live.torch_internals import get_shard_offsets
from tests.live.models import build_module, get_differences, make_random_tensor

BLOCK = "model.layers.0.mlp.experts"
TENSORS = {
    f"{BLOCK}.gate_up_proj": make_random_tensor(5, 12, 4),
    f"{BLOCK}.down_proj": make_random_tensor(5, 4, 6, seed=1),
    "norm": make_random_tensor(1),
}


def check_model(model):
    checker = WeightChecker(model)
    result = checker.checksum()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    checker.snapshot()
    checker.reset_tensors()
    result["overwritten"] = list(get_differences(checker))
    model.load_state_dict(weights)
    checker.compare()
    return result


if __name__ == "__main__":
    rank, directory = int(sys.argv[1]), Path(sys.argv[2])
    distributed.init_process_group("gloo", (directory / "store").as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    assert get_shard_offsets(distribute_tensor(torch.ones(2, 5), mesh, [Shard(1)])) == (0, 3 * rank)
    by_columns = build_module({f"{BLOCK}.down_proj": torch.empty(0)})
    by_columns.get_submodule(BLOCK).down_proj = nn.Parameter(
        distribute_tensor(TENSORS[f"{BLOCK}.down_proj"], mesh, [Shard(2)])
    )
    results = [check_model(fully_shard(build_module(TENSORS), mesh=mesh)), check_model(by_columns)]
    (directory / f"{rank}.json").write_text(json.dumps(results))
    distributed.destroy_process_group()
