# For editors. `python -m hotslice.pipeline.schema` prints this file; do not edit it.
$schema: https://json-schema.org/draft/2020-12/schema
$ref: '#/$defs/Config'
$defs:
  Config:
    title: Config
    type: object
    properties:
      source:
        description: one Hub id, URL or directory, as text
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      reference:
        description: one Hub id, URL or directory, as text
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      assignment:
        description: one file's name, a pruned model's location, or the word all
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      keep:
        description: a count for each layer (96), a share ("30%") or a size (120GB)
        anyOf:
        - type: integer
        - type: number
        - type: string
        - type: 'null'
        default: null
      field:
        description: the name of one entry or column
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: integer
        - type: 'null'
        default: null
      invert:
        description: true or false
        type: boolean
        default: false
      uniform:
        description: true or false
        type: boolean
        default: false
      skip_layers:
        description: a list of layers, such as [3, 4]
        type: array
        items:
          type: integer
          minimum: 0
          maximum: 9223372036854775807
        default: []
      results:
        description: a directory's name, as text
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      store:
        description: a directory's name, as text
        anyOf:
        - type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      store_size:
        description: a size such as 400GB or 4MiB
        anyOf:
        - type: integer
          minimum: 0
          maximum: 9223372036854775807
        - type: string
        default: 400GB
      part_size:
        description: auto, or a size such as 8GB
        anyOf:
        - type: integer
          minimum: 0
          maximum: 9223372036854775807
        - type: string
        default: auto
      coalesce:
        $ref: '#/$defs/Coalesce'
      download:
        $ref: '#/$defs/Download'
      verify:
        $ref: '#/$defs/Verify'
      calibration:
        $ref: '#/$defs/Calibration'
      pruned:
        $ref: '#/$defs/Pruned'
      export:
        $ref: '#/$defs/Export'
    required: []
    additionalProperties: false
  Coalesce:
    title: Coalesce
    type: object
    properties:
      max_gap:
        description: a size such as 400GB or 4MiB
        anyOf:
        - type: integer
          minimum: 0
          maximum: 9223372036854775807
        - type: string
        default: 4MiB
      max_waste:
        description: a share of the requested bytes, such as 0.005
        type: number
        minimum: 0
        maximum: 1000
        default: 0.005
    required: []
    additionalProperties: false
  Download:
    title: Download
    type: object
    properties:
      connections:
        description: an integer from 1 to 1024
        type: integer
        minimum: 1
        maximum: 1024
        default: 32
    required: []
    additionalProperties: false
  Verify:
    title: Verify
    type: object
    properties:
      device:
        description: auto, cpu or cuda
        enum:
        - auto
        - cpu
        - cuda
        default: auto
      coverage:
        description: auto, or a share above 0 and up to 1, such as 0.02
        anyOf:
        - type: number
          exclusiveMinimum: 0
          maximum: 1
        - enum:
          - auto
        default: auto
      whole_tensors:
        description: an integer, 0 or more
        type: integer
        minimum: 0
        maximum: 9223372036854775807
        default: 10
      min_cosine:
        description: a number from 0 to 1, such as 0.98
        type: number
        minimum: 0
        maximum: 1
        default: 0.98
      seed:
        description: an integer, 0 or more
        type: integer
        minimum: 0
        maximum: 9223372036854775807
        default: 1234
    required: []
    additionalProperties: false
  Calibration:
    title: Calibration
    type: object
    properties:
      text:
        description: a list of files or directories
        type: array
        items:
          type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        default: []
      held_out:
        description: a list of files or directories
        anyOf:
        - type: array
          items:
            type: string
            minLength: 1
            pattern: ^[^\x00-\x1f]*$
        - type: 'null'
        default: null
      max_tokens:
        description: an integer, 1 or more
        type: integer
        minimum: 1
        maximum: 1099511627776
        default: 262144
      sequence_length:
        description: an integer, 2 or more
        type: integer
        minimum: 2
        maximum: 16777216
        default: 2048
      device:
        description: auto, cpu or cuda
        enum:
        - auto
        - cpu
        - cuda
        default: auto
    required: []
    additionalProperties: false
  Pruned:
    title: Pruned
    type: object
    properties:
      keep_experts:
        description: true or false
        type: boolean
        default: true
    required: []
    additionalProperties: false
  Export:
    title: Export
    type: object
    properties:
      dtype:
        description: bfloat16, float16 or float32
        anyOf:
        - enum:
          - bfloat16
          - float16
          - float32
        - type: 'null'
        default: null
      num_layers:
        description: an integer, 1 or more
        anyOf:
        - type: integer
          minimum: 1
          maximum: 16777216
        - type: 'null'
        default: null
      replace:
        description: 'module patterns with their locations, such as "*.self_attn":
          org/other'
        type: object
        propertyNames:
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        additionalProperties:
          type: string
          minLength: 1
          pattern: ^[^\x00-\x1f]*$
        default: {}
    required: []
    additionalProperties: false
