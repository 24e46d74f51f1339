"""`hotslice inspect`: what a checkpoint holds, from its headers alone."""

from json import dumps

from cyclopts import App

inspect = App(name="inspect", help_epilogue="Example:\n  hotslice inspect org/model@main")


@inspect.default
def inspect_checkpoint(location: str, /, *, json: bool = False) -> None:
    """Show what a checkpoint holds, and where its config says otherwise.

    Args:
        location: A Hub id, a URL or a directory.
        json: Print every module, as JSON.
    """
    from hotslice.checkpoint.metadata import CheckpointMetadata, read_index_and_headers
    from hotslice.inspection.inspection import Inspection
    from hotslice.storage.location import parse_location

    inspection = Inspection(CheckpointMetadata(*read_index_and_headers(parse_location(location))))
    print(dumps(inspection.to_dict()) if json else inspection.format_text())
