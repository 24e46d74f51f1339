"""Dequantizing an NVFP4 checkpoint, against compressed-tensors' `convert_checkpoint`.

    python -m benchmarks.export [speed] [disk] [granite]

speed: both as whole commands, from a directory, with time and peak memory.
disk: the peak disk space of an export from the loopback Hub.
granite: the logits of real Granite, quantized by compressed-tensors and exported.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.audit_models import MODELS, quantize_model
from benchmarks.harness import (
    DATA,
    create_scratch_directory,
    print_table,
    run_cases,
    time_command,
    time_workflow,
    warm_page_cache,
)
from benchmarks.prune_speed import measure_disk_usage, measure_peak_disk
from testbed.checkpoints import save_checkpoint
from testbed.process import serve_in_process
from testbed.project import Project
from testbed.quantizers import QUANTIZERS

# GLM-5.2's matrices. With 8 layers, the checkpoint is 2.04 GB and its export 7.25 GB.
LAYER_COUNT = int(os.environ.get("HOTSLICE_BENCH_LAYERS", "8"))
EXPERT_COUNT, HIDDEN_SIZE, EXPERT_SIZE = 12, 6144, 2048
_ACTIVATION_SCALE = "input_global_scale"  # `convert_checkpoint` refuses a checkpoint that has it.
_CONVERT = """
import sys
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
source, output, workers = sys.argv[1:]
workers = workers if workers == "auto" else int(workers)
convert_checkpoint(source, output, CompressedTensorsDequantizer(source), workers, device="cpu")
"""


def prepare_checkpoint() -> Path:
    """A shard for each layer. Every expert has the same values, which neither tool can exploit."""
    directory = DATA / f"export-{LAYER_COUNT}"
    if (directory / "config.json").exists():
        return directory
    directory.mkdir(parents=True, exist_ok=True)
    matrix = torch.randn(EXPERT_SIZE, HIDDEN_SIZE, generator=torch.Generator().manual_seed(0))
    up, down = (QUANTIZERS["ct_nvfp4"](m.bfloat16() / 50) for m in (matrix, matrix.T.contiguous()))
    weight_map = {}
    for layer in range(LAYER_COUNT):
        tensors = {
            f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.{role}": tensor.clone()
            for expert in range(EXPERT_COUNT)
            for name, quantized in {"gate": up, "up": up, "down": down}.items()
            for role, tensor in quantized.tensors.items()
            if role != _ACTIVATION_SCALE
        }
        shard = f"model-{layer + 1:05}-of-{LAYER_COUNT:05}.safetensors"
        save_file(tensors, directory / shard)
        weight_map |= dict.fromkeys(tensors, shard)
    index = {"metadata": {}, "weight_map": weight_map}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    for group in up.config["config_groups"].values():
        group["input_activations"] = None
    config = {
        "model_type": "glm4_moe",
        "hidden_size": HIDDEN_SIZE,
        "num_hidden_layers": LAYER_COUNT,
        "n_routed_experts": EXPERT_COUNT,
        "quantization_config": up.config,
    }
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def benchmark_speed() -> None:
    source, costs = prepare_checkpoint(), {}
    with create_scratch_directory() as directory:
        project = Project(directory / "ours", source=source, export={"dtype": "bfloat16"})
        warm_page_cache(source)
        costs["hotslice"] = time_workflow(project, "export")
        shutil.rmtree(project.directory)
        for workers in ("auto", os.process_cpu_count()):
            warm_page_cache(source)
            command = [sys.executable, "-c", _CONVERT, source, directory / "theirs", workers]
            costs[f"convert_checkpoint, max_workers={workers}"] = time_command(command)
            shutil.rmtree(directory / "theirs")
    rows = [
        (name, c.seconds, c.cpu_seconds, max(c.memory.values()) / 1e9, c.seconds / ours.seconds)
        for ours in [costs["hotslice"]]
        for name, c in costs.items()
    ]
    title = f"Dequantizing {measure_disk_usage(source) / 1e9:.2f} GB of NVFP4"
    print_table(title, ("", "s", "CPU s", "largest process, GB", "time / hotslice's"), rows)
    print({name: f"{size / 1e9:.2f} GB" for name, size in costs["hotslice"].memory.items()})


def benchmark_disk() -> None:
    source = prepare_checkpoint()
    with create_scratch_directory() as directory, serve_in_process({"org/model": source}) as hub:
        settings = {"source": "org/model", "export": {"dtype": "bfloat16"}, "part_size": 1}
        project = Project(directory, hub.env, **settings)
        peak = measure_peak_disk(project, "export")
        size = measure_disk_usage(project.results / "exported")
        source_size, fetched_size = measure_disk_usage(source), hub.log.bytes_served
    part_size = source_size / LAYER_COUNT
    row = size / 1e9, peak / 1e9, peak / (size + 2 * part_size), fetched_size / source_size
    columns = "output, GB", "peak, GB", "peak / (output + 2 parts)", "fetched / source"
    print_table("Disk space of an export from the Hub", columns, [row])


def decompress_with_library(source: Path, output: Path) -> dict[str, torch.Tensor]:
    tensors = load_file(source / "model.safetensors")
    tensors = {name: t for name, t in tensors.items() if not name.endswith(_ACTIVATION_SCALE)}
    config = json.loads((source / "config.json").read_bytes())
    copy = save_checkpoint(source.with_name("weights-only"), tensors, **config)
    time_command([sys.executable, "-c", _CONVERT, copy, output, 1])
    return load_file(output / "model.safetensors")


def benchmark_granite() -> None:
    """The expected model is the original, with the library's decompressed matrices copied in."""
    from huggingface_hub import snapshot_download
    from transformers import AutoModelForCausalLM

    patterns = ["config.json", "*.safetensors"]
    original = Path(snapshot_download(MODELS["granite"][0], allow_patterns=patterns))
    tokens = torch.arange(1000, 1032)[None]
    with create_scratch_directory() as directory, torch.no_grad():
        source = quantize_model(original, "ct_nvfp4", directory / "source")
        project = Project(directory, source=source, export={"dtype": "bfloat16"})
        project.run("export")
        model, problems = AutoModelForCausalLM.from_pretrained(
            project.results / "exported", output_loading_info=True
        )
        logits = model(tokens).logits

        model = AutoModelForCausalLM.from_pretrained(original)
        original_logits = model(tokens).logits
        for name, matrix in decompress_with_library(source, directory / "decompressed").items():
            block, is_expert, suffix = name.partition(".experts.")
            if is_expert:
                index, projection, _ = suffix.split(".")
                experts = model.get_submodule(f"{block}.experts")
                gate, up = experts.gate_up_proj[int(index)].chunk(2)
                down = experts.down_proj[int(index)]
                {"gate_proj": gate, "up_proj": up, "down_proj": down}[projection].copy_(matrix)
            elif name.endswith("_proj.weight"):
                model.get_parameter(name).copy_(matrix)
        expected = model(tokens).logits
    errors = [float((other - logits).abs().max()) for other in (expected, original_logits)]
    columns = "loading problems", "logit error, to the library's", "to the unquantized model's"
    print_table("Granite", columns, [(sum(map(len, problems.values())), *errors)])


if __name__ == "__main__":
    cases = {"speed": benchmark_speed, "disk": benchmark_disk, "granite": benchmark_granite}
    run_cases(__doc__, cases)
