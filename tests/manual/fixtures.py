"""The checkpoints and files that the manual's examples name."""

import json
import random
import shutil

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from testbed.checkpoints import save_checkpoint
from testbed.quantizers import QUANTIZERS, Calibration
from testbed.stages import run_target
from testbed.tiny_models import randomize_weights

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER_COUNT, EXPERT_COUNT, VOCABULARY_SIZE = 5, 32, 64
_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
}
_QUANTIZERS = {"NVFP4": "ct_nvfp4", "FP8": "ct_fp8_channel", "INT4": "ct_int4_g32"}


def write_repositories(directory):
    """Return the directory of each Hub repository, by its name in the examples."""
    qwen = transformers.Qwen3MoeConfig(
        num_hidden_layers=LAYER_COUNT, num_experts=EXPERT_COUNT, moe_intermediate_size=32, **_SIZES
    )
    # config/granite-routing.json needs the real model's numbers of layers and experts.
    granite = transformers.GraniteMoeConfig(num_hidden_layers=24, num_local_experts=32, **_SIZES)
    original = _save_model(qwen, directory / "original")
    repositories = {"org/model": original, GRANITE: _save_model(granite, directory / "granite")}
    for suffix, quantizer in _QUANTIZERS.items():
        repositories[f"org/model-{suffix}"] = _quantize(original, directory / suffix, quantizer)
    pruned = run_target(
        "pruned",
        source=original,
        assignment=_write_scores(directory / "scores.json"),
        keep=8,
        uniform=True,
        results=directory / "results",
    ).pruned
    shutil.copytree(original, directory / "dataset" / "step-900")
    return repositories | {
        "org/model-mismatched": _quantize(
            original, directory / "mismatched", _QUANTIZERS["FP8"], "3.self_attn.o_proj"
        ),
        "other/model-pruned": pruned,
        "datasets/org/checkpoints": directory / "dataset",
        "zai-org/GLM-5.2": original,
        "lukealonso/GLM-5.2-NVFP4": repositories["org/model-NVFP4"],
    }


def write_user_files(directory, repositories):
    """A page may replace any of these with a block of its own."""
    (directory / "hot.json").write_text('{"3": [0, 17, 25], "4": [5, 9]}')
    (directory / "my.yaml").write_text("source: org/model-NVFP4\nassignment: hot.json\n")
    _write_scores(directory / "scores.json")
    generator = random.Random(0)

    def generate_text():
        return " ".join(str(generator.randrange(VOCABULARY_SIZE)) for _ in range(40))

    for name in ("code", "src"):
        (directory / name).mkdir()
        for index in range(10):
            (directory / name / f"{index}.py").write_text(generate_text())
    chat = {"messages": [{"role": "user", "content": generate_text()}]}
    (directory / "chat.jsonl").write_text(json.dumps(chat))
    shutil.copytree(repositories["org/model-FP8"], directory / "models" / "model-FP8")


def _write_scores(path):
    generator = random.Random(0)
    scores = [[generator.random() for _ in range(EXPERT_COUNT)] for _ in range(LAYER_COUNT)]
    path.write_text(json.dumps(scores))
    return path


def _save_model(config, directory):
    """In its tokenizer, the word `7` is token 7."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        randomize_weights(model)
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY_SIZE)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template="{{ messages[0].content }}"
    ).save_pretrained(directory)
    return directory


def _quantize(original, directory, quantizer, dense_module=None):
    """The config declares every projection as quantized, even `dense_module`."""
    tensors = load_file(original / "model.safetensors")
    # One peak gives gate and up the same global scale, as engines need.
    calibration = Calibration(shared_peak=torch.tensor(1.0))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        module = name.removesuffix(".weight")
        if module != f"model.layers.{dense_module}":
            quantized = QUANTIZERS[quantizer](tensors.pop(name), calibration)
            tensors |= {f"{module}.{role}": t.clone() for role, t in quantized.tensors.items()}
    config = json.loads((original / "config.json").read_text())
    settings = quantized.config | {"ignore": ["lm_head", "re:.*mlp.gate$"]}
    return save_checkpoint(directory, tensors, **config, quantization_config=settings)
