import json

from hotslice import WeightChecker
from tests.live.models import build_module, hash_tensor
from tests.live.shard_rank import BLOCK, TENSORS
from tests.ranks import run_two_ranks


def test_each_of_two_real_ranks_checks_its_own_shards(tmp_path):
    run_two_ranks("tests.live.shard_rank", tmp_path)

    whole = WeightChecker(build_module(TENSORS)).checksum()["checksums"]
    down = f"{BLOCK}.down_proj"
    for rank, owned in enumerate(["012", "34"]):
        by_experts, by_columns = json.loads((tmp_path / f"{rank}.json").read_text())
        experts = {k: v for k, v in whole.items() if k != "norm" and k.split(".")[3] in owned}
        assert by_experts["checksums"] == experts | {"norm": hash_tensor(TENSORS["norm"][rank:])}
        assert by_experts["overwritten"] == [*experts, "norm"][: len(experts) + 1 - rank]
        assert by_experts["parallelism_info"].items() >= {("rank", rank), ("size", 2)}
        assert by_columns["checksums"] == {down: hash_tensor(TENSORS[down].chunk(2, 2)[rank])}
        assert by_columns["overwritten"] == [down]
