"""The contract with transformers' internals: each use of them agrees with its public API."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from hotslice.modeling.configs import find_transformers_directory, is_registered_model_type
from hotslice.modeling.meta_model import QUANTIZATION_METHODS, MetaModel
from testbed.families import save_tiny


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "nemotron_h", "kimi_k25"])
def test_converting_the_saved_tensors_gives_the_models_parameters(tmp_path, family):
    expected = save_tiny(family, tmp_path).state_dict()
    tensors = load_file(tmp_path / "model.safetensors")
    meta_model = MetaModel(tmp_path, trust_remote_code=False)
    loader = meta_model.loader
    assert all(parameter.is_meta for parameter in meta_model.parameters.values())
    assert meta_model.parameters.keys() == expected.keys()

    converted = loader.convert(tensors)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in converted.items())
    routes = map(loader.find_route, tensors)
    filled = {name for route in routes for name in loader.list_filled_parameters(route)}
    assert filled == converted.keys()
    assert meta_model.filter_ignored_keys(expected.keys() - filled, set()) == (set(), set())
    assert meta_model.filter_ignored_keys({min(filled)}, {"extra"})[1] == {"extra"}
    assert loader.find_route("model.extra.weight") is None


def test_the_search_of_the_registry_finds_every_model_type():
    directory = find_transformers_directory()
    # CONFIG_MAPPING also holds the types that other libraries register on import.
    for model_type in transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES:
        assert is_registered_model_type(model_type, directory), model_type
    assert not is_registered_model_type("no_such_model", directory)
    assert not is_registered_model_type(["mixtral"], directory)


def test_quantization_methods():
    assert {"fp8", "compressed-tensors", "mxfp4"} <= set(QUANTIZATION_METHODS)
