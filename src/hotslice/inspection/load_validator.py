"""Checks that transformers would load a checkpoint correctly: names, then shapes, then values.

Names and shapes cannot show that a scale is misread or dropped inside a conversion. So one module
of each kind is read, put through transformers' own code, and compared with hotslice's values.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np
import torch

from hotslice.checkpoint.metadata import CheckpointMetadata
from hotslice.checkpoint.weight import TensorInfo
from hotslice.formats.definition import dequantize, to_torch_tensor
from hotslice.formats.packed import RawTensor
from hotslice.formats.parsing import parse_weight
from hotslice.formats.schemes import AUXILIARY_ROLES, QuantizationSpec
from hotslice.formatting import format_count
from hotslice.modeling.meta_model import MetaModel, Route, summarize_error
from hotslice.modeling.modules import Module, mask_numbers
from hotslice.storage.directory import DirectorySource

# Rounding the scales and then the values to BF16 gives an error of about 0.003.
MAX_ERROR = 0.01
# Dividing by an NVFP4 multiplier turns a largest weight w into 2688 ** 2 / w.
MAX_WEIGHT = 1e4


class IncompatibleConfigError(Exception):
    """The reason why a quantization config does not load the checkpoint."""


class LoadValidator:
    def __init__(
        self, meta_model: MetaModel, metadata: CheckpointMetadata, modules: list[Module]
    ) -> None:
        self._meta_model, self._metadata, self._modules = meta_model, metadata, modules
        self._directory = DirectorySource(metadata.location)
        self._quantization_config = metadata.model_config.parse_quantization_config()
        self._routes: dict[str, Route] = {}
        self.compared_count = self.uncompared_count = 0  # kinds of quantized module

    def validate(self) -> None:
        """Raises IncompatibleConfigError."""
        unused = self._check_names()
        seen = set()
        for group in self._group_by_parameter():
            sample = self._select_first_expert(group)
            if (kind := self._get_module_type(sample)) not in seen:
                seen.add(kind)
                self._check_group(sample)
        if unused:
            raise IncompatibleConfigError(
                f"reads the weights right, but would drop {_describe_tensors(unused)}"
            )

    def _check_names(self) -> set[str]:
        """Returns the unused activation scales, which matter least and so are reported last."""
        loader, unused = self._meta_model.loader, set()
        for name in self._metadata.tensors:
            if route := loader.find_route(name):
                self._routes[name] = route
            elif not self._metadata.layout.is_mtp(name):  # transformers builds no MTP layers.
                unused.add(name)
        filled = {
            name
            for route in set(self._routes.values())
            for name in loader.list_filled_parameters(route)
        }
        missing, unused = self._meta_model.filter_ignored_keys(
            set(self._meta_model.parameters) - filled, unused
        )
        unused_scales = {
            name for name in unused if name.rpartition(".")[2] in AUXILIARY_ROLES - {"bias"}
        }
        causes = (
            [f"would drop {_describe_tensors(unused - unused_scales)}"]
            if unused - unused_scales
            else []
        )
        causes += [f"does not find {_describe_tensors(missing)}"] if missing else []
        if causes:
            raise IncompatibleConfigError("; ".join(causes))
        return unused_scales

    def _group_by_parameter(self) -> Iterable[list[Module]]:
        """The modules that go into one parameter together, such as a layer's gates and ups."""
        units = defaultdict(list)
        for module in self._modules:
            routes = [
                self._routes[name] for name in module.tensors.values() if name in self._routes
            ]
            if routes:
                units[min(route.target for route in routes)].append(module)
        return units.values()

    def _select_first_expert(self, group: list[Module]) -> list[Module]:
        experts = defaultdict(list)
        for module in group:
            experts[module.experts].append(module)
        first, *others = experts.values()
        target = min(self._routes[name].target for name in self._list_routed_names(first))
        if others or (first[0].experts and self._meta_model.parameters[target].ndim > 2):
            if len({self._get_signature(expert) for expert in experts.values()}) > 1:
                raise IncompatibleConfigError(
                    f"fuses experts that are stored in different ways into {target}"
                )
            count = sum(len(ids or ()) for ids in experts)
            if (expected := len(self._meta_model.parameters[target])) != count:
                raise IncompatibleConfigError(
                    f"expects {expected} experts in {target}, and {count} are stored"
                )
        return first

    def _list_routed_names(self, modules: list[Module]) -> list[str]:
        return [name for m in modules for name in m.tensors.values() if name in self._routes]

    def _get_signature(self, modules: list[Module]) -> frozenset[object]:
        tensors = self._metadata.tensors
        return frozenset(
            (module.name.rpartition(".")[2], role, tensors[name].dtype, tensors[name].shape)
            for module in modules
            for role, name in module.tensors.items()
        )

    def _get_module_type(self, sample: list[Module]) -> tuple[object, ...]:
        targets = sorted({self._routes[name].target for name in self._list_routed_names(sample)})
        parameters = map(self._meta_model.parameters.__getitem__, targets)
        scheme = self._meta_model.get_scheme(targets[0].rpartition(".")[0])
        expected = tuple((parameter.dtype, parameter.shape) for parameter in parameters)
        return mask_numbers(targets[0]), expected, self._get_signature(sample), str(scheme)

    def _check_group(self, sample: list[Module]) -> None:
        is_quantized = any(module.comparison.is_quantized for module in sample)
        tensors = {}
        for module in sample:
            for name in self._list_routed_names([module]):
                tensor = self._metadata.tensors[name]
                # Dense weights have nothing to misread, and an embedding may be large.
                if is_quantized:
                    tensors[name] = to_torch_tensor(
                        self._map_tensor(self._get_first_slice(module, tensor))
                    )
                else:
                    tensors[name] = torch.empty(tensor.shape, device="meta")
        try:
            loaded = self._meta_model.loader.convert(tensors)
            self._check_shapes(loaded, is_sliced=sample[0].experts is not None)
            if is_quantized:
                self._check_values(sample, loaded)
        except IncompatibleConfigError:
            raise
        except Exception as error:  # Any error from the library is the result.
            action = "fuse the experts of" if sample[0].experts else "load"
            location = sample[0].name.partition(".experts.")[0]
            raise IncompatibleConfigError(
                f"cannot {action} {location}: {summarize_error(error)}"
            ) from None

    def _get_first_slice(self, module: Module, tensor: TensorInfo) -> TensorInfo:
        count = len(module.experts or ())
        return (
            tensor.slice_rows(0, 1) if module.is_stack and tensor.shape[:1] == (count,) else tensor
        )

    def _map_tensor(self, tensor: TensorInfo) -> RawTensor:
        file = self._metadata.files[tensor.shard]
        data = self._directory.map_range(file, tensor.start, tensor.length)
        return RawTensor(tensor.dtype, tensor.shape, np.frombuffer(data, np.uint8))

    def _check_shapes(self, loaded: dict[str, torch.Tensor], is_sliced: bool) -> None:
        for name, tensor in loaded.items():
            expected = self._meta_model.parameters[name].shape
            if tensor.shape != expected and not (is_sliced and tensor.shape == (1, *expected[1:])):
                raise IncompatibleConfigError(
                    f"expects {name} as {list(expected)}, and gets {list(tensor.shape)}"
                )

    def _check_values(self, sample: list[Module], loaded: dict[str, torch.Tensor]) -> None:
        owner = next(iter(loaded)).rpartition(".")[0]
        if self._meta_model.get_scheme(owner):
            loaded = {f"{owner}.weight": self._meta_model.decompress(owner, loaded)}
        elif any(_holds_codes(self._meta_model.parameters[name]) for name in loaded):
            loaded = {}  # It stays quantized, for a GPU's kernels.
        is_readable = loaded and all(module.comparison.format for module in sample)
        expected_values = self._compute_expected_values(sample, loaded) if is_readable else {}
        if not expected_values:
            self.uncompared_count += 1
            return
        for target, expected in expected_values.items():
            error = float(
                (loaded[target].float() - expected).norm() / expected.norm().clamp(min=1e-30)
            )
            if not error <= MAX_ERROR:
                scales = sorted(
                    {role for m in sample for role in m.tensors if "scale" in role}
                    - AUXILIARY_ROLES
                )
                raise IncompatibleConfigError(
                    f"would misread {target} (relative error {error:.3g}) from {', '.join(scales)}"
                )
        self.compared_count += 1

    def _compute_expected_values(
        self, sample: list[Module], loaded: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """hotslice's values, fused and renamed as transformers does it to dense weights."""
        dense = {}
        for module in sample:
            tensors = {}
            for role, name in module.tensors.items():
                tensor = self._metadata.tensors[name]
                is_sliced = self._get_first_slice(module, tensor) is not tensor
                tensors[role] = self._map_tensor(tensor.get_item(0) if is_sliced else tensor)
            stored_format = module.comparison.format
            configured = self._quantization_config.get_spec(module.name)
            declared = QuantizationSpec(
                block=stored_format.block if stored_format else None,
                zero_offset=configured.zero_offset,
            )
            values = dequantize(parse_weight(tensors, declared))
            if (
                stored_format
                and stored_format.scheme.divisor
                and (peak := values.abs().max()) > MAX_WEIGHT
            ):
                raise IncompatibleConfigError(
                    f"would divide {module.name} by a {stored_format.scheme.divisor.name} that "
                    f"looks like ModelOpt's multiplier: its weights would reach {peak:.2g}"
                )
            if module.is_stack:  # The model holds a stack in either orientation.
                target = max(loaded, key=lambda name: loaded[name].numel())
                is_transposed = "blocks" in tensors or loaded[target].shape[1:] != values.shape
                return {target: (values.T if is_transposed else values)[None]}
            dense[f"{module.name}.weight"] = values
        return self._meta_model.dense_loader.convert(dense)


def _holds_codes(parameter: torch.Tensor) -> bool:
    return parameter.element_size() == 1 or not parameter.is_floating_point()


def _describe_tensors(names: Collection[str]) -> str:
    roles = sorted({name.rpartition(".")[2] for name in names})
    return f"{', '.join(roles[:5])} ({format_count(len(names), 'tensor')}, such as {min(names)})"
