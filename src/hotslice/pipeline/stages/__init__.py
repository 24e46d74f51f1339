"""The work of each stage, between the files under `results` and the library."""
