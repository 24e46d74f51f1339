# Read when no other config is named. With no `source`, hotslice runs its offline demo.
# docs/config.md describes every key.

# source: org/model-NVFP4
# reference: org/model
# assignment: hot.json
skip_layers: []
