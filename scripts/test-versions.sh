#!/usr/bin/env bash
# Runs the tests on the newest Python that conda-forge has, and with the lowest declared versions
# of the dependencies. It needs micromamba. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -x .cache/python/bin/python ] || micromamba create -q -y -p "$PWD/.cache/python" -c conda-forge python
make test PYTHON=.cache/python/bin/python VENV=.venv-newest ARGS="$*"

"${PYTHON:-python3}" - >.cache/lowest.txt <<'PYTHON'
import re, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
extras = [needs for name, needs in project["optional-dependencies"].items() if name not in ("all", "dev")]
tests_need_newer = {"botocore", "google-auth", "protobuf"}
for need in sum(extras, project["dependencies"]):
    lowest = re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", need)  # none for an extra of our own
    if lowest and lowest[1] not in tests_need_newer:
        print("==".join(lowest.groups()))
PYTHON
PIP_CONSTRAINT="$PWD/.cache/lowest.txt" make test VENV=.venv-lowest ARGS="$*"
