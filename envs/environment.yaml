# micromamba create -f envs/environment.yaml installs this checkout with the locked versions.
name: hotslice
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      - --constraint requirements.lock
      - ..
