#!/usr/bin/env bash
# Run the live tests against TURNLOG_MODEL, or else against a tiny model that llama.cpp serves here.
# Arguments go to pytest. PYTHON names an interpreter that has turnlog[dev].
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if [ -n "${TURNLOG_MODEL:-}" ]; then
    exec "$python" -m pytest -m live tests/live "$@"
fi

recipe=../shared/real-model
cache=.cache/live
fail() {
    echo "$1 Or set TURNLOG_MODEL=provider:name to test a hosted model." >&2
    exit 1
}
[ -d "$recipe" ] || fail "The tiny model is built from $recipe, which is not here."
mkdir -p "$cache"

server=$cache/llama/bin/llama-server
if [ ! -x "$server" ]; then
    command -v micromamba >/dev/null || fail "Install micromamba, which fetches llama.cpp."
    micromamba create -q -y -p "$PWD/$cache/llama" -c conda-forge 'llama.cpp=*=cpu*'
fi

if [ ! -f "$cache/smol.gguf" ]; then
    "$python" -m venv "$cache/convert"
    "$cache/convert/bin/pip" install -q gguf huggingface_hub ml_dtypes numpy safetensors
    "$cache/convert/bin/python" "$recipe/make_gguf.py" "$cache/partial.gguf"
    mv "$cache/partial.gguf" "$cache/smol.gguf"
    rm -r "$cache/convert"
fi

port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
"$server" -m "$cache/smol.gguf" --host 127.0.0.1 --port "$port" --offline -c 4096 \
    --threads 1 --jinja --chat-template-file "$recipe/tools.jinja" >"$cache/server.log" 2>&1 &
pid=$!
trap 'kill "$pid" 2>/dev/null || true' EXIT

for _ in $(seq 240); do
    if curl -sf --noproxy '*' -o /dev/null "http://127.0.0.1:$port/health"; then
        export TURNLOG_MODEL=llama.cpp:smol LLAMA_CPP_BASE_URL=http://127.0.0.1:$port
        TURNLOG_TINY_MODEL=1 NO_PROXY=127.0.0.1 no_proxy=127.0.0.1 \
            "$python" -m pytest -m live tests/live "$@"
        exit
    fi
    kill -0 "$pid" 2>/dev/null || break
    sleep 0.5
done
fail "llama.cpp did not start: see $cache/server.log."
