"""Check every MoE model type of the installed transformers, and write the support table.

python -m testbed.sweep                  # all types; rewrites the table in docs/formats.md
python -m testbed.sweep ergo jetmoe      # only these; writes nothing
"""

import argparse
import contextlib
import io
import re
import traceback
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from testbed.project import ROOT
from testbed.sweep_checks import Support, check_model_type
from testbed.tiny_models import list_moe_model_types

MANUAL_PAGE = ROOT / "docs" / "formats.md"
_TABLE = re.compile(r"(?<=<!-- families:start -->\n).*(?=<!-- families:end -->)", re.DOTALL)


def format_support_table(support_by_type: Mapping[str, Support]) -> str:
    """Markdown with one row for each distinct result."""
    types_by_result = defaultdict(list)
    for model_type, support in support_by_type.items():
        cause = support.refusal.partition(": ")[2].partition(". ")[0]
        types_by_result[support.is_read, support.is_pruned, cause].append(f"`{model_type}`")
    pruned_count = sum(support.is_pruned for support in support_by_type.values())
    read_count = sum(support.is_read for support in support_by_type.values())
    lines = [
        f"Of the {len(support_by_type)} MoE model types in transformers {transformers.__version__},"
        f" hotslice reads the experts of {read_count} and prunes {pruned_count}.\n",
        "| `model_type` | Read | Pruned | Cause of the refusal |",
        "|---|---|---|---|",
    ]
    for (*flags, cause), model_types in sorted(types_by_result.items(), reverse=True):
        answers = ("yes" if flag else "no" for flag in flags)
        sentence = f"{cause[0].upper()}{cause[1:]}." if cause else ""
        lines.append(f"| {' | '.join((', '.join(model_types), *answers, sentence))} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*")
    parser.add_argument("--page", type=Path, default=MANUAL_PAGE, help="the page with the table")
    parser.add_argument(
        "--live-names", action="store_true", help="save under the live models' tensor names"
    )
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    support_by_type, failed = {}, []
    for model_type in arguments.model_types or list_moe_model_types():
        try:
            with TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
                support = check_model_type(model_type, Path(directory), not arguments.live_names)
        except Exception:
            failed.append(model_type)
            print(f"{model_type}: FAILED\n{traceback.format_exc(limit=-2)}", flush=True)
        else:
            support_by_type[model_type] = support
            print(f"{model_type}: {support.refusal or 'pruned'}", flush=True)
    if failed:
        raise SystemExit(f"Failed: {' '.join(failed)}")
    if not arguments.model_types and not arguments.live_names:
        table, page = format_support_table(support_by_type), arguments.page.read_text()
        arguments.page.write_text(_TABLE.sub(lambda _: table, page))


if __name__ == "__main__":
    main()
