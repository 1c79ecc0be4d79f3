# Sourced by the other scripts: makes .venv, and installs trtsmith in it with the given extras and
# the TensorRT that suits this machine.
cd "$(dirname "${BASH_SOURCE[0]}")/.."

flavour() {
  local capability
  capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | head -n 1) || true
  case "$capability" in
    7.5 | 8.6 | 8.9 | 12.[0-9]) echo rtx ;;
    [0-9]*.[0-9]) echo tensorrt ;;
    *) echo rtx ;; # No GPU: only TensorRT-RTX builds without one.
  esac
}

set_up() {
  [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
  . .venv/bin/activate
  echo "Installing trtsmith[$1] in .venv"
  python -m pip install --quiet --disable-pip-version-check --editable ".[$1]"
}
