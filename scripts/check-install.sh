#!/usr/bin/env bash
# Installs turnlog outside the checkout, from its wheel and from its git URL, and uses it there,
# with no extra and with each extra alone.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$scratch"' EXIT
cd "$scratch"
unset TURNLOG_MODEL TURNLOG_STORE

"${PYTHON:-python3}" -m venv venv
PATH="$scratch/venv/bin:$PATH"
export PIP_DISABLE_PIP_VERSION_CHECK=1

demo_and_serve() {
    turnlog demo >/dev/null
    port=$(python -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
    turnlog serve --port "$port" &
    server=$!
    fetch=(curl --silent --show-error --fail --retry 60 --retry-delay 1 --retry-connrefused)
    page=$("${fetch[@]}" "http://127.0.0.1:$port/" 2>/dev/null)
    script=$(sed -n 's/.*<script[^>]* src="\([^"]*\)".*/\1/p' <<<"$page" | head -n 1)
    "${fetch[@]}" --output /dev/null "http://127.0.0.1:$port/${script:?the console has no script}"
    kill "$server"
    wait "$server" || true
    server=
}

pip wheel --quiet --no-deps --wheel-dir dist "$repository"
wheel=$(echo dist/*.whl)
pip install --quiet "$wheel"
turnlog demo >/dev/null
complaint=$(turnlog serve 2>&1 || true)
grep -qF 'pip install "turnlog[server]"' <<<"$complaint"

installed() { pip list --format freeze | cut -d= -f1 | sort; }
installed >base.txt
extras=$(python -c 'from importlib.metadata import metadata; print(*metadata("turnlog").get_all("Provides-Extra"))')
for extra in $extras; do
    case $extra in all | dev) continue ;; esac
    echo "With the extra $extra alone"
    pip install --quiet --no-compile "$wheel[$extra]"
    python "$repository/scripts/use-extra.py" "$extra"
    installed | comm -13 base.txt - | xargs pip uninstall --quiet --yes
done

pip install --quiet "$wheel[server]"
demo_and_serve

pip uninstall --quiet --yes turnlog
pip install --quiet "git+file://$repository"
demo_and_serve
echo "The wheel and the git URL both install and run, and so does each extra."
