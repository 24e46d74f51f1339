"""One of two FSDP2 ranks: train a step, then save the checkpoint and the logits."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.training.tiny import CONFIG, METADATA, TOKENS, Tiny


def main(rank, run):
    dist.init_process_group("gloo", f"file://{run.parent}/rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = Tiny(CONFIG, METADATA)
    model.blocks[0] = checkpoint_wrapper(model.blocks[0])
    fully_shard(model.blocks[0], mesh=mesh)
    fully_shard(
        model.blocks[1],
        mesh=mesh,
        shard_placement_fn=lambda weight: Shard(1) if weight.shape == (9, 6) else None,
    )
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model(TOKENS.roll(rank)).square().mean().backward()
    optimizer.step()

    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optim": moments}, checkpoint_id=run / "fsdp2_epoch_2")
    with torch.no_grad():
        torch.save(model(TOKENS), run.parent / f"logits{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
