#!/bin/sh
# Builds a directory that installs on a box without a network: the interpreter, the locked wheels and the installer.
# Usage: [EXTRAS=network,tools] [DASHBOARD=aarch64|x86_64] deploy/bundle.sh DIRECTORY [aarch64|x86_64]
# With DASHBOARD, it also builds the dashboard's bundle for that architecture, in DIRECTORY/dashboard.
set -eu
umask 022
start_directory=$PWD
cd "$(dirname "$0")/.."
. scripts/environment.sh

[ $# -ge 1 ] || fail "DIRECTORY is missing; usage: deploy/bundle.sh DIRECTORY [aarch64|x86_64]"
output_directory=$(cd "$start_directory" && realpath -m "$1")
architecture=${2:-$(uname -m)}
extras=${EXTRAS:-}
for name in "$architecture" ${DASHBOARD:+"$DASHBOARD"}; do
    case $name in
    aarch64 | x86_64) ;;
    *) fail "the architecture '$name' is not supported; use aarch64 or x86_64" ;;
    esac
done
[ ! -e "$output_directory/wheels" ] || fail "$output_directory already holds a bundle; name a new directory"
[ $# -lt 3 ] || echo "The argument '$3' is ignored: the bundle includes Python $python_version." >&2

pack_python() {
    download_python "$work_directory/python" "$architecture" ||
        fail "uv cannot download Python $python_version for $architecture; install micromamba, or check the network"
    (
        # The daemon needs no headers, Tk, dbm, line editor or other programs, and uses the system's zoneinfo and TLS files.
        cd "$work_directory/python"
        find bin ! -type d ! -name python3 ! -name "python$python_version" -delete
        rm -rf conda-meta etc include share ssl ./*-conda-linux-gnu lib/*.a lib/*tcl* lib/*tk* lib/tdbc* lib/thread* \
            lib/libreadline* lib/libhistory* lib/libgomp* lib/libitm* lib/libquadmath* \
            lib/python*/lib-dynload/readline* lib/python*/lib-dynload/_tkinter* lib/python*/lib-dynload/_dbm* \
            lib/python*/idlelib lib/python*/tkinter lib/python*/test lib/python*/site-packages/*
    )
    tar --create --use-compress-program "gzip -1" --file "$bundle_directory/python.tar.gz" -C "$work_directory" python
}

run_pip() {
    "$tools_directory/build/bin/python" -m pip --quiet --disable-pip-version-check "$@"
}

download_locked_wheels() {
    case $extras in
    *train*) lock_file=$locks_directory/development.txt ;;
    *) lock_file=$locks_directory/box.txt ;;
    esac
    # uv selects the libraries for these extras and this architecture, and keeps the hashes that its output file has.
    cp "$lock_file" "$bundle_directory/requirements.txt"
    "$uv" pip compile --quiet pyproject.toml ${extras:+--extra "$extras"} --constraints "$lock_file" --generate-hashes \
        --python "$tools_directory/build" --python-version "$python_version" --no-header --no-annotate \
        --python-platform "$architecture-manylinux_2_28" --output-file "$bundle_directory/requirements.txt"
    # pip does not treat the older glibc tags as implied.
    for glibc in 2014 _2_17 _2_24 _2_26 _2_27 _2_28; do set -- "$@" --platform "manylinux${glibc}_$architecture"; done
    run_pip download "$@" --python-version "$python_version" --only-binary :all: --no-deps --require-hashes \
        --requirement "$bundle_directory/requirements.txt" --dest "$bundle_directory/wheels"
}

# Builds from a copy, because in a checkout setuptools would also pack what earlier releases left in build/.
build_project_wheel() {
    mkdir "$work_directory/source"
    cp -R pyproject.toml README.md detector models "$work_directory/source"
    run_pip wheel --no-deps --no-build-isolation --ignore-requires-python --wheel-dir "$bundle_directory/wheels" \
        "$work_directory/source"
}

work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
bundle_directory=$work_directory/bundle
mkdir "$bundle_directory"
install_build_tools
download_locked_wheels
build_project_wheel
pack_python
[ -z "${DASHBOARD:-}" ] || (
    dashboard_architecture=$DASHBOARD
    EXTRAS=dashboard${extras:+,$extras} DASHBOARD='' \
        sh deploy/bundle.sh "$bundle_directory/dashboard" "$dashboard_architecture" >/dev/null
)
cp deploy/install.sh deploy/*.yaml systemd/*.service "$bundle_directory"
cd "$bundle_directory"
echo "$extras" >extras
echo "$architecture" >architecture
# The YAML files have no checksum, so that they can be edited before the bundle is copied.
sha256sum architecture extras install.sh ./*.service python.tar.gz wheels/* >SHA256SUMS
mkdir -p "$output_directory"
mv ./* "$output_directory"
echo "Give $output_directory to the rollout playbook, or copy it to a box and run its install.sh there as root."
