#!/usr/bin/env bash
# Installs the project on one node. The arguments are key=value defaults for every run on it.
set -euo pipefail
base=$HOME/.raytrain_ocr

[[ -d $base/venv ]] || "${PYTHON:-python3}" -m venv "$base/venv"
pip=("$base/venv/bin/python" -m pip)
# Ray sets this variable only on worker nodes. One that joins later must get the head's versions.
if [[ ${RAY_HEAD_IP-} ]]; then
  "${pip[@]}" install --quiet --editable "$base/project" --constraint "$base/versions.txt"
else
  "${pip[@]}" install --quiet --editable "$base/project"
  # A suffix such as +cpu names a build, which may not suit a worker's GPU.
  "${pip[@]}" list --format freeze --exclude raytrain-ocr | sed 's/+.*//' >"$base/versions.txt"
fi

{
  printf 'export PATH=%q:$PATH\n' "$base/venv/bin"
  printf 'export RAYTRAIN_OCR_DEFAULTS=%q\n' "${*@Q}"
  echo 'export RAY_USAGE_STATS_ENABLED=0'
} >"$base/environment"
# Ray runs each command in a shell that reads ~/.bashrc first.
line='source ~/.raytrain_ocr/environment'
grep -qsxF "$line" ~/.bashrc || printf '\n%s\n' "$line" >>~/.bashrc
