# Sourced by the backend checks. Moves to the checkout's root.

cd "$(dirname "$0")/.."
cache=${XDG_CACHE_HOME:-$HOME/.cache}/expertd
python=.venv/bin/python

fail() {
    echo "$1" >&2
    exit 1
}

# toolkit NAME PACKAGE...: installs conda-forge's packages, once, and sets $toolkit to their folder.
toolkit() {
    toolkit=$cache/toolkits/$1
    shift
    [ "$(cat "$toolkit/packages" 2>/dev/null)" = "$*" ] && return
    command -v micromamba >/dev/null || fail "The toolkit comes from conda-forge: put micromamba on PATH."
    micromamba create --yes --quiet --prefix "$toolkit" --override-channels --channel conda-forge "$@"
    echo "$*" >"$toolkit/packages"
}

[ -x $python ] || fail "There is no .venv: run 'make install' first."
