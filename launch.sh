#!/usr/bin/env bash
# ./launch.sh [KEY=VALUE ...]                     install on first use, then `qat train`
# ./launch.sh quantize|convert|evaluate|... ...   the other commands
# ./launch.sh test [PYTEST ARGS]                  lint, types and tests; -m "not slow" runs fewer, and --exhaustive all
# ./launch.sh gpu                                 the CUDA tests and the GPU benchmark
# ./launch.sh bench                               training, memory and inference beside the peers
#
# Several nodes: run it on each with NNODES, NODE_RANK, MASTER_ADDR and NPROC_PER_NODE set, or under srun.
set -euo pipefail

project=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=${QAT_VENV:-$project/.venv}

# ONNX Runtime has no build for a newer Python than .python-version names.
find_python() {
    local version
    version=$(<"$project/.python-version")
    for candidate in ${PYTHON:-python$version python3 python}; do
        if [[ $("$candidate" -V 2>/dev/null) == "Python $version."* ]]; then
            echo "$candidate"
            return
        fi
    done
    echo "error: qat needs Python $version. Install it, or name it with PYTHON=/path/to/python." >&2
    return 1
}

# Installs the project with the given extras, unless that was done since its requirements last changed.
install() {
    local stamp="$venv/.installed${1:+-$1}" wanted
    wanted="$project $(cat "$project/pyproject.toml" "$project/litert-converter.txt" | cksum)"
    [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && return
    mkdir -p "$venv"
    (
        # Under srun, every task gets here at once.
        if command -v flock >/dev/null; then flock 9; fi
        [[ $(cat "$stamp" 2>/dev/null) == "$wanted" ]] && exit
        echo "Installing into $venv. The first time takes a few minutes." >&2
        if [[ ! -x $venv/bin/pip ]]; then
            python=$(find_python)
            "$python" -m venv "$venv"
        fi
        if ! "$venv/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; then
            echo "error: $venv has a Python that is too old. Delete that folder, and run this again." >&2
            exit 1
        fi
        # Most of these modules are never imported, and Python compiles the others on first use, if it may store them.
        pip=("$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile)
        pip+=(${PYTHONDONTWRITEBYTECODE:+--compile})
        "${pip[@]}" --no-warn-conflicts --editable "$project${1:+[$1]}" >&2
        if [[ $1 =~ litert|test|peers ]]; then
            "${pip[@]}" --no-deps --requirement "$project/litert-converter.txt" >&2
        fi
        echo "$wanted" | tee "$venv/.installed" >"$stamp"
    ) 9>"$venv/.lock"
}

export PATH="$venv/bin:$PATH"
case "${1:-}" in
test)
    shift
    unset PYTHONDONTWRITEBYTECODE # The tests start many processes, and each would compile the same modules.
    install test
    cd "$project"
    ruff check .
    ruff format --check .
    lint-imports --no-cache
    mypy
    exec pytest --numprocesses 2 --dist worksteal "$@"
    ;;
gpu)
    install test
    cd "$project"
    python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "error: torch finds no GPU.")'
    pytest -m cuda
    for compiled in "" --compile; do
        python benchmarks/training_step.py resnet50 mobilenet_v2 bert_base --device cuda --bf16 $compiled \
            --batch 64 --size 224 --tokens 128 --peers
    done
    ;;
bench)
    install peers
    for benchmark in training_step memory inference; do
        python "$project/benchmarks/$benchmark.py"
    done
    ;;
quantize | convert | evaluate | analyze | plan | -h | --help)
    install "${QAT_EXTRAS:-}"
    exec qat "$@"
    ;;
*)
    [[ ${1:-} == train ]] && shift
    install "${QAT_EXTRAS:-}"
    if ((${NNODES:-1} > 1)); then
        exec torchrun --nnodes "$NNODES" --node-rank "${NODE_RANK:?set it to the number of this node, from 0}" \
            --master-addr "${MASTER_ADDR:?set it to the address of node 0}" --master-port "${MASTER_PORT:-29500}" \
            --nproc-per-node "${NPROC_PER_NODE:-1}" --no-python qat train "$@"
    fi
    exec qat train "$@"
    ;;
esac
