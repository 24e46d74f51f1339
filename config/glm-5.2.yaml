# GLM-5.2's hot experts in NVFP4, checked against 2% of the rows of the BF16 original.
# Put your experts in hot.json, and start with the `plan` target: this moves 100 GB or more.
source: lukealonso/GLM-5.2-NVFP4
reference: zai-org/GLM-5.2
assignment: hot.json
