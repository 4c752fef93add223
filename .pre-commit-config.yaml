# The checks of .ci/run, in the active environment, which needs the dev extra.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: bash .ci/lint
        language: system
        pass_filenames: false
        files: \.(py|toml)$
        stages: [pre-commit]
      - id: tests
        name: the default tests
        entry: pytest
        language: system
        pass_filenames: false
        always_run: true
        stages: [pre-push]
      - id: ci
        name: all of CI, with the slow tests and the installs
        entry: bash .ci/run
        language: system
        pass_filenames: false
        always_run: true
        stages: [manual]
