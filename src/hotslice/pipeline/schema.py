"""The config that users write. These classes are its one schema, and hold every default.

Each description completes the sentence "it must be ...", which a wrong value is answered with.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00-\x1f]*$")]

Count = Annotated[Natural, Meta(description="an integer, 0 or more")]
Boolean = Annotated[bool, Meta(description="true or false")]
Size = Annotated[Natural | str, Meta(description="a size such as 400GB or 4MiB")]
LocationText = Annotated[Text | None, Meta(description="one Hub id, URL or directory, as text")]
Directory = Annotated[Text | None, Meta(description="a directory's name, as text")]
Device = Annotated[Literal["auto", "cpu", "cuda"], Meta(description="auto, cpu or cuda")]


class Section(Struct, forbid_unknown_fields=True):
    pass


class Coalesce(Section):
    max_gap: Size = "4MiB"
    max_waste: Annotated[
        float, Meta(ge=0, le=1000, description="a share of the requested bytes, such as 0.005")
    ] = 0.005


class Download(Section):
    connections: Annotated[int, Meta(ge=1, le=1024, description="an integer from 1 to 1024")] = 32


class Verify(Section):
    device: Device = "auto"
    coverage: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | Literal["auto"],
        Meta(description="auto, or a share above 0 and up to 1, such as 0.02"),
    ] = "auto"
    whole_tensors: Count = 10
    min_cosine: Annotated[
        float, Meta(ge=0, le=1, description="a number from 0 to 1, such as 0.98")
    ] = 0.98
    seed: Count = 1234


class Pruned(Section):
    keep_experts: Boolean = True


class Calibration(Section):
    text: Annotated[list[Text], Meta(description="a list of files or directories")] = []
    held_out: Annotated[list[Text] | None, Meta(description="a list of files or directories")] = (
        None
    )
    max_tokens: Annotated[int, Meta(ge=1, le=2**40, description="an integer, 1 or more")] = 262144
    sequence_length: Annotated[int, Meta(ge=2, le=2**24, description="an integer, 2 or more")] = (
        2048
    )
    device: Device = "auto"


class Export(Section):
    dtype: Annotated[
        Literal["bfloat16", "float16", "float32"] | None,
        Meta(description="bfloat16, float16 or float32"),
    ] = None
    num_layers: Annotated[
        Annotated[int, Meta(ge=1, le=2**24)] | None, Meta(description="an integer, 1 or more")
    ] = None
    replace: Annotated[
        dict[Text, Text],
        Meta(description='module patterns with their locations, such as "*.self_attn": org/other'),
    ] = {}


class Config(Section):
    source: LocationText = None
    reference: LocationText = None
    assignment: Annotated[
        Text | None, Meta(description="one file's name, a pruned model's location, or the word all")
    ] = None
    keep: Annotated[
        int | float | str | None,
        Meta(description='a count for each layer (96), a share ("30%") or a size (120GB)'),
    ] = None
    field: Annotated[Text | int | None, Meta(description="the name of one entry or column")] = None
    invert: Boolean = False
    uniform: Boolean = False
    skip_layers: Annotated[list[Natural], Meta(description="a list of layers, such as [3, 4]")] = []
    results: Directory = None
    store: Directory = None
    store_size: Size = "400GB"
    part_size: Annotated[Natural | str, Meta(description="auto, or a size such as 8GB")] = "auto"
    coalesce: Coalesce = msgspec.field(default_factory=Coalesce)
    download: Download = msgspec.field(default_factory=Download)
    verify: Verify = msgspec.field(default_factory=Verify)
    calibration: Calibration = msgspec.field(default_factory=Calibration)
    pruned: Pruned = msgspec.field(default_factory=Pruned)
    export: Export = msgspec.field(default_factory=Export)


def build_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | msgspec.json.schema(Config)


if __name__ == "__main__":
    print("# For editors. `python -m hotslice.pipeline.schema` prints this file; do not edit it.")
    print(msgspec.yaml.encode(build_json_schema()).decode(), end="")
