"""Choosing the source for a location."""

from hotslice.storage.directory import DirectorySource
from hotslice.storage.location import Location
from hotslice.storage.source import Source


def open_source(location: Location, connections: int = 32) -> Source:
    # The imports are deferred because `requests` would slow the start of every job on a directory.
    match location.kind:
        case "folder":
            return DirectorySource(location)
        case "url":
            from hotslice.storage.web import WebSource

            return WebSource(location, connections)
        case "s3":
            from hotslice.storage.s3 import S3Source

            return S3Source(location, connections)
        case "hub":
            from hotslice.storage.hub import HubBucketSource
            from hotslice.storage.hub_cache import CachedRepoSource

            source_type = CachedRepoSource if location.revision else HubBucketSource
            return source_type(location, connections)
