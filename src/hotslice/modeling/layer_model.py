"""transformers' own model on the meta device, with no weights until a stage is loaded."""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.modeling_utils import local_torch_dtype

from hotslice.checkpoint.layout import Layout
from hotslice.checkpoint.model_config import CONFIG_FILE, serialize_config
from hotslice.checkpoint.routers import find_routers
from hotslice.errors import HotsliceError
from hotslice.modeling.expert_forward import find_experts_modules
from hotslice.modeling.layer_loading import Stage, StageLoader, get_decoded_name
from hotslice.modeling.layer_patching import patch_attributes
from hotslice.modeling.meta_model import Loader, build_model, summarize_error

log = logging.getLogger(__name__)


class LayerModel:
    """The dense form of a checkpoint's model. `layers` ends with the MTP layers that can be run."""

    def __init__(
        self, layout: Layout, dtype: torch.dtype, device: torch.device, *, allows_int16: bool
    ) -> None:
        self.layout, self.dtype, self.device = layout, dtype, device
        self.allows_int16 = allows_int16
        self._routers = {
            n: t for router in find_routers(layout).values() for n, t in router.items()
        }
        with self.translate_errors():
            self.model = self._build_model()
            self.decoder, self.layers = self._find_layers()
            self.layer_count = len(self.layers)
            self.experts = self._find_experts(
                self.layers, 0, set(layout.layers) - layout.mtp_layers
            )
            self.head = self.model.get_output_embeddings()
            if not isinstance(self.head, nn.Module):
                raise self.build_error("transformers builds it without an output projection")
            self.vocabulary_size: int = self.decoder.get_input_embeddings().num_embeddings
            # Towers beside the language model are never run.
            owners: dict[nn.Module, Stage | None] = {
                self.model.base_model: None,
                self.model: "trunk",
            }
            owners |= {self.decoder: "trunk", self.head: "head"}
            owners |= {layer: index for index, layer in enumerate(self.layers)}
            loader = Loader(self.model, self.model.state_dict())
            self._loaders = [
                StageLoader(self.model, loader, owners, self._routers, self.allows_int16)
            ]
            _initialize_buffers(self.model, device)
        self.mtp_model: Any = None
        if layout.mtp_layers:
            try:
                self._add_mtp_layers()
            except Exception as error:  # The model's code raises errors of any type.
                log.info("transformers cannot run the MTP layers: %s", summarize_error(error))

    def find_stages(self, tensor_name: str) -> set[Stage]:
        return set().union(*(loader.find_stages(tensor_name) for loader in self._loaders))

    def load_stage(
        self, stage: Stage, tensors: Mapping[str, torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Give the stage its parameters, from dense tensors under their checkpoint names."""
        with self.translate_errors():
            patches = [
                patch
                for loader in self._loaders
                for patch in loader.build_stage_patches(stage, tensors, self.device)
            ]
        return patch_attributes(patches)

    def override_tensors(
        self, index: int, tensors: Mapping[str, torch.Tensor]
    ) -> AbstractContextManager[None]:
        """Replace some tensors of a loaded decoder layer. Their shapes may change."""
        return patch_attributes(
            self._loaders[0].build_override_patches(index, tensors, self.device)
        )

    def get_lookahead(self, index: int) -> int:
        """Return how many tokens ahead layer `index` reads: none, unless it is an MTP layer."""
        return max(index - self.layer_count + 1, 0)

    def build_error(self, reason: str) -> HotsliceError:
        model_config = self.layout.model_config
        return HotsliceError(
            f"{model_config.location} (model type {model_config.config.get('model_type')!r}) "
            f"cannot be calibrated: {reason}. Use `assignment` instead of `calibration.text`."
        )

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Refuse the model by name if transformers' code fails on it."""
        try:
            yield
        except (HotsliceError, OSError):
            raise
        except (MemoryError, torch.OutOfMemoryError):
            raise HotsliceError(
                f"Calibration ran out of memory on the device `{self.device}`. Lower "
                "`calibration.sequence_length`, or choose another `calibration.device`."
            ) from None
        except Exception as error:  # The model's code raises errors of any type.
            cause = summarize_error(error)
            raise self.build_error(f"transformers failed on it ({cause})") from error

    def _build_model(self) -> Any:
        content = self.layout.model_config.config
        if str(content.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise self.build_error(
                f"transformers {transformers.__version__} does not implement it, and hotslice "
                "never runs a checkpoint's code"
            )
        with tempfile.TemporaryDirectory() as directory:
            Path(directory, CONFIG_FILE).write_bytes(serialize_config(content))
            config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        # A config can name kernels on the Hub here, which are code. None selects a built-in one.
        config._attn_implementation, config._experts_implementation = None, "eager"
        with torch.device("meta"):
            model = build_model(config, self.dtype, trust_remote_code=False)
        model.config.dtype = self.dtype
        return model.eval().requires_grad_(False)

    def _find_layers(self) -> tuple[Any, list[nn.Module]]:
        """The language model is the innermost transformers model around the routed experts."""
        for module in reversed(list(self.model.get_decoder().modules())):
            for child in module.children() if hasattr(module, "get_input_embeddings") else ():
                if isinstance(child, nn.ModuleList) and find_experts_modules(child):
                    return module, list(child)
        raise self.build_error("its experts do not use transformers' experts interface")

    def _find_experts(
        self, layers: list[nn.Module], start: int, stored: set[int]
    ) -> dict[int, nn.Module]:
        found = {index: find_experts_modules(layer) for index, layer in enumerate(layers, start)}
        if any(len(modules) != (index in stored) for index, modules in found.items()):
            raise self.build_error("its layers do not have one set of routed experts each")
        return {index: found[index][0] for index in sorted(stored)}

    def _add_mtp_layers(self) -> None:
        from transformers.modeling_layers import MtpModel

        with torch.device("meta"), local_torch_dtype(self.dtype):
            model = MtpModel(self.model, len(self.layout.mtp_layers)).eval().requires_grad_(False)
        layers = list(model.layers)
        experts = self._find_experts(layers, self.layer_count, set(self.layout.mtp_layers))
        owners: dict[nn.Module, Stage | None] = {model: "trunk", model.embed_tokens: None}
        owners |= {model.shared_head: None} | {m: i for i, m in enumerate(layers, self.layer_count)}
        steps = model.get_weight_conversions(self.model)
        name_loader = Loader(model, model.state_dict(), steps=steps)
        loader = StageLoader(model, name_loader, owners, self._routers, self.allows_int16)
        stacks = [name for layer in self.layout.layers.values() for name in layer.stacks]
        names = [name for name in self.layout.non_expert_names + stacks if self.layout.is_mtp(name)]
        if missing := loader.find_missing([*names, *map(get_decoded_name, names)]):
            raise ValueError(f"no tensor fills {min(missing)}")
        _initialize_buffers(model, self.device)
        self.mtp_model = model
        self.layers += layers
        self.experts |= experts
        self._loaders.append(loader)


def _initialize_buffers(model: Any, device: torch.device) -> None:
    """Compute the buffers that no checkpoint stores, such as rotary frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            path, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(path), attribute, torch.empty_like(buffer, device=device))
    model.initialize_weights()
