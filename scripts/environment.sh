# Sourced by the other scripts: makes an environment, and finds the TensorRT that suits this machine.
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

pip_install() {
  python -m pip install --quiet --disable-pip-version-check "$@"
}

# The environment's folder, the extras, and further packages.
set_up() {
  [ -x "$1/bin/python" ] || "${PYTHON:-python3}" -m venv "$1"
  . "$1/bin/activate"
  echo "Installing trtsmith[$2] in $1"
  pip_install --editable ".[$2]" "${@:3}"
}
