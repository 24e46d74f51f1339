# Prunes a real 2.7 GB model to the 24 most used of each layer's 32 experts:
#   hotslice prune config/granite.yaml
# docs/pruning.md gives the loss that this selection causes.
source: ibm-granite/granite-3.1-1b-a400m-instruct
# How often each expert was routed to on Python's manual, from benchmarks/granite_routing.py.
assignment: config/granite-routing.json
keep: 24
