# Shared by the scripts here and by .ci/run. Source it; it moves to the repository's root.
#
#   PYTHON        the interpreter to use (default: the first found that is 3.11 or later)
#   FUSELT_CUDA   12 or 13 (default: 13, unless the driver or a GPU is too old for it)
#   FUSELT_VENV   where the environment goes (default: .venv)

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
export PIP_DISABLE_PIP_VERSION_CHECK=1

fail() {
    echo "error: $*" >&2
    exit 1
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "fuselt needs Python 3.11 or later: install it, or set PYTHON to its path"
}

# Prints the extra that suits this machine's driver and GPUs. CUDA 13 dropped the GPUs under
# compute capability 7.5, though its first drivers still run them. fuselt cannot be asked yet.
cuda_extra() {
    local python
    case "${FUSELT_CUDA:-}" in
        12 | 13) echo "cu$FUSELT_CUDA" ;;
        "") python=$(find_python) && "$python" - <<'PYTHON'
from ctypes import CDLL, byref, c_int

def ask(function, *arguments):
    answer = c_int(0)
    function(byref(answer), *arguments)
    return answer.value

def too_old():
    try:
        driver = CDLL("libcuda.so.1")
    except OSError:
        return False
    if 0 < ask(driver.cuDriverGetVersion) < 13000:
        return True
    count = 0 if driver.cuInit(0) else ask(driver.cuDeviceGetCount)
    devices = [ask(driver.cuDeviceGet, index) for index in range(count)]
    major, minor = 75, 76  # CUdevice_attribute
    get = driver.cuDeviceGetAttribute
    return any((ask(get, major, each), ask(get, minor, each)) < (7, 5) for each in devices)

print("cu12" if too_old() else "cu13")
PYTHON
            ;;
        *) fail "FUSELT_CUDA is '$FUSELT_CUDA': use 12 or 13" ;;
    esac
}

# make_venv FOLDER [options of venv]
make_venv() {
    local python
    python=$(find_python) || exit
    "$python" -m venv "$@" ||
        fail "could not make $1: on Debian and Ubuntu, install python3-venv"
}

# A CC with a space in it is a command with arguments, which is not looked up.
require_compiler() {
    command -v "${CC:-cc}" >/dev/null || [[ ${CC:-} == *" "* ]] ||
        fail "building fuselt needs a C compiler: on Debian and Ubuntu, install build-essential"
    [[ -f $(python -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h ]] ||
        fail "building fuselt needs Python's headers: on Debian and Ubuntu, install python3-dev"
}

# set_up EXTRA...: installs fuselt, editable, and puts its environment first on PATH.
# It does nothing more when those extras are there and no file that the build reads has changed.
set_up() {
    local venv=${FUSELT_VENV:-.venv} cuda sources extra current=true
    cuda=$(cuda_extra) || exit
    local stamps=$venv/fuselt-stamps
    if [[ -d $stamps && ! -d $stamps/$cuda ]]; then
        make_venv "$venv" --clear  # it is ours, and two CuPy packages cannot share it
    elif [[ ! -x $venv/bin/pip ]]; then
        make_venv "$venv"
    fi
    stamps=$stamps/$cuda
    mkdir -p "$stamps"
    PATH=$(cd "$venv/bin" && pwd):$PATH

    sources=$(find pyproject.toml setup.py include src -type f \
        \( -name '*.toml' -o -path setup.py -o -name '*.h' -o -name '*.pyx' -o -name '*.pxd' \) \
        -exec sha256sum {} + | sort | sha256sum)
    for extra; do
        [[ -f $stamps/$extra && $(<"$stamps/$extra") == "$sources" ]] || current=false
    done
    if $current && python -c 'import fuselt.lt' 2>/dev/null; then
        return
    fi

    require_compiler
    local extras
    extras=$cuda$(printf ',%s' "$@")
    echo "Installing fuselt[$extras] into $venv. The first time, this takes a few minutes." >&2
    python -m pip install --quiet --editable ".[$extras]" >&2
    for extra; do
        echo "$sources" >"$stamps/$extra"
    done
}
