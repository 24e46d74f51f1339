"""The path of every file under `results`."""

from pathlib import Path
from typing import Literal, NamedTuple

Side = Literal["source", "reference"]


class JobId(NamedTuple):
    """A job that runs once for each part, or for each side, has that as its `scope`."""

    stage: str
    scope: str = ""


class CheckpointPaths:
    def __init__(self, root: Path, model_config: Path) -> None:
        self.root = root
        self.index = root / "index.json"
        self.headers = root / "headers.json"
        self.model_config = model_config


class PartPaths:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.source_plan = root / "source.json"
        self.reference_plan = root / "reference.json"
        self.samples = root / "samples"
        self.verified = root / "verified.json"
        self.shards = root / "shards.json"  # the part's files in the output model


class ModelPaths:
    """An output model is written to `staging`, which replaces `root` when it is complete."""

    def __init__(self, results: Path, name: str) -> None:
        self.root = results / name
        self.staging = results / f"{name}.unfinished"
        self.modified = results / f"{name}.modified"
        self.replaced = results / "state" / f"{name}.replaced"
        self.plan = results / "state" / f"{name}-plan.json"
        self.origin = results / "state" / f"{name}-origin.json"


class Results:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.parts = root / "parts"
        self.source = CheckpointPaths(root, self.parts / "source.json")
        self.reference = CheckpointPaths(root / "reference", self.parts / "reference.json")
        self.selection = root / "selection.tsv"
        self.manifest = root / "manifest.json"
        self.experts = root / "experts"
        self.experts_index = self.experts / "model.safetensors.index.json"
        self.verification = root / "verification.tsv"
        self.audit = root / "audit.tsv"
        self.scores = root / "scores.tsv"
        self.quality = root / "quality.tsv"
        self.sha256sums = root / "SHA256SUMS"
        self.checksums = root / "checksums.json"
        self.report = root / "report.json"
        self.page = root / "report.html"
        self.regions = root / "regions"
        self.pruned_model = ModelPaths(root, "pruned")
        self.exported_model = ModelPaths(root, "exported")
        self.pruned, self.exported = self.pruned_model.root, self.exported_model.root
        self.logs = root / "logs"
        self.demo = root / "demo-input"

        self.part_index = self.parts / "index.json"
        self.trunk = self.get_part("trunk")

        self.state = root / "state"
        self.run = self.state / "run.json"
        self.invocation = self.state / "invocation.json"
        self.lock = self.state / "lock"
        self.errors = self.state / "errors"
        self.registry = self.state / "files"
        self.records = self.state / "records"
        self.progress = self.state / "progress"
        self.report_sections = self.state / "report"
        self.selection_notes = self.state / "selection.json"

    def get_part(self, name: str) -> PartPaths:
        return PartPaths(self.parts / name)

    def get_checkpoint(self, side: Side) -> CheckpointPaths:
        return self.source if side == "source" else self.reference

    def get_expert_file(self, layer: int, expert: int) -> Path:
        return self.experts / f"layer-{layer:03}-expert-{expert:03}.safetensors"

    def get_log(self, job: JobId, token: str) -> Path:
        return self.logs / job.stage / f"{job.scope}.{token}.log".removeprefix(".")

    def get_record(self, job: JobId, token: str) -> Path:
        return self.records / job.stage / job.scope / f"{token}.json"

    def get_report_section(self, name: str) -> Path:
        return self.report_sections / f"{name}.json"

    def get_progress_file(self, job: JobId) -> Path:
        return self.progress / f"{job.stage}.{job.scope}"

    def get_name(self, path: Path) -> str:
        """The path relative to `results`, as records and checksum files have it."""
        return str(path).removeprefix(f"{self.root}/")

    def is_internal(self, path: Path) -> bool:
        """Whether the path is in a directory that holds only the workflow's own files."""
        return self.get_name(path).startswith(("parts/", "state/"))

    @property
    def models(self) -> tuple[ModelPaths, ...]:
        return self.pruned_model, self.exported_model

    @property
    def reserved_paths(self) -> list[Path]:
        """What a run with the default target may write, apart from its logs and the store."""
        return [
            *(
                path
                for side in (self.source, self.reference)
                for path in (side.index, side.headers)
            ),
            *(self.selection, self.manifest, self.verification, self.sha256sums, self.checksums),
            *(self.report, self.page, self.experts, self.regions, self.parts, self.demo),
        ]
