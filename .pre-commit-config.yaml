# These run the tools that `make dev` installs. Turn them on with `.venv/bin/pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(jupyter_gpumem|scripts)/
        pass_filenames: false
      - id: front-end
        name: tsc, eslint and prettier
        entry: npm --prefix labextension run check
        language: system
        files: ^labextension/
        pass_filenames: false
