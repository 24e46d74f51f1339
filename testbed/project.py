"""A user's directory, in which tests and benchmarks run the real workflow."""

import csv
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

ROOT = Path(__file__).parents[1]
SNAKEMAKE = [sys.executable, "-m", "snakemake", "--snakefile", str(ROOT / "Snakefile")]
HOTSLICE = str(Path(sys.executable).with_name("hotslice"))


class CommandResult(NamedTuple):
    status: int
    output: str

    @property
    def rules(self) -> Counter[str]:
        """How many jobs of each rule Snakemake started."""
        return Counter(re.findall(r"^(?:local)?(?:rule|checkpoint) (\w+):", self.output, re.M))


class Project:
    """`config` may be changed between runs. An assignment that is a mapping goes to hot.json."""

    def __init__(
        self, directory: Path, env: Mapping[str, str] | None = None, **config: Any
    ) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.results = directory, directory / "results"
        self.env = {**os.environ, **(env or {})}
        self.config = {"results": self.results, **config}

    def write_config(self) -> Path:
        config = dict(self.config)
        if isinstance(config.get("assignment"), Mapping):
            (self.directory / "hot.json").write_text(json.dumps(config["assignment"]))
            config["assignment"] = self.directory / "hot.json"
        path = self.directory / "config.yaml"
        path.write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
        return path

    def build_command(self, *arguments: str) -> list[str]:
        config = str(self.write_config())
        return [*SNAKEMAKE, "--configfile", config, "--cores", "all", *arguments]

    def run(self, *arguments: str, check: bool = True, cwd: Path | None = None) -> CommandResult:
        done = subprocess.run(
            self.build_command(*arguments),
            cwd=cwd or self.directory,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1200,
        )
        assert not check or done.returncode == 0, done.stdout
        return CommandResult(done.returncode, done.stdout)

    def read_json(self, name: str) -> Any:
        return json.loads((self.results / name).read_bytes())

    def read_table(self, name: str = "verification.tsv") -> list[dict[str, str]]:
        with (self.results / name).open(newline="") as file:
            return list(csv.DictReader(file, dialect="excel-tab"))
