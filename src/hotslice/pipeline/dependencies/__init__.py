"""What each job depends on, with a module for each group of targets.

A module has `STAGES`, with a function that describes the inputs of each stage's jobs, and
`TARGETS`, with a function that lists each target's jobs in the order of their summaries.
"""
