# After a crash the same command resumes. A record is written atomically, so none is incomplete,
# and hotslice holds its own lock, which ends with the run.
ignore-incomplete: true
nolock: true
# Every input is `ancient`, so with this trigger alone a job runs only if its record is missing.
rerun-triggers: [mtime]
max-checksum-file-size: 0
scheduler: greedy
