# shellcheck shell=sh
# Set-up functions shared by the scripts here and by deploy/bundle.sh. Source it from the project's root.

python_version=$(cat .python-version)
locks_directory=$PWD/scripts/locks
# Holds uv and the downloaded programs. It is outside .venv, so that rebuilding .venv keeps them.
tools_directory=${TOOLS_DIRECTORY:-$PWD/.venv-tools}
uv=$tools_directory/build/bin/uv

fail() {
    echo "$(basename "$0"): $1" >&2
    exit 2
}

has_command() {
    command -v "$1" >/dev/null
}

# install_debian_packages PACKAGE...: installs those that are missing. Does nothing on other distributions.
install_debian_packages() {
    has_command apt-get || return 0
    missing_packages=$(for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || echo "$package"
    done | xargs)
    [ -n "$missing_packages" ] || return 0
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    echo "Installing Debian packages: $missing_packages" >&2
    # shellcheck disable=SC2086
    $sudo apt-get update -qq &&
        $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing_packages >&2 ||
        return 1
    # Debian enables a server when it installs it, and most listen on every interface. The tests start their own.
    for package in $missing_packages; do
        case $package in
        mosquitto | nginx | prometheus*) $sudo systemctl disable --now --quiet "$package" 2>/dev/null || true ;;
        esac
    done
}

# create_conda_environment DIRECTORY MICROMAMBA_ARGUMENT...
create_conda_environment() {
    has_command micromamba || return 1
    echo "Installing $2 from conda-forge" >&2
    rm -rf "$1"
    micromamba create --quiet --yes --override-channels --channel conda-forge --prefix "$@" >&2
}

# Runs outside the project, where .python-version could make a version manager's shim fail.
run_system_python() (
    cd / && python3 "$@"
)

install_venv_module() {
    run_system_python -c 'import ensurepip' 2>/dev/null || install_debian_packages python3-venv || true
}

# Installs the locked uv, pip and setuptools into a virtual environment of the system's python3.
install_build_tools() {
    build_environment=$tools_directory/build
    if cmp -s "$locks_directory/build.txt" "$build_environment/lock.txt" &&
        "$build_environment/bin/python" -c 'import pip' 2>/dev/null; then
        return 0
    fi
    install_venv_module
    run_system_python -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "python3 is missing, is older than 3.11 or has no venv module; install python3 and python3-venv"
    run_system_python -m venv --clear "$build_environment"
    "$build_environment/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile --require-hashes \
        --requirement "$locks_directory/build.txt"
    cp "$locks_directory/build.txt" "$build_environment/lock.txt"
}

# download_conda_python DIRECTORY ARCHITECTURE
download_conda_python() {
    # The prefix is compiled into OpenSSL. With /etc, it trusts the system's authorities in /etc/ssl.
    create_conda_environment "$1" "python=$python_version" --platform "linux-${2#x86_}" --relocate-prefix /etc \
        --always-copy --no-pyc || return 1
    rm -f "$1"/lib/libpython*.so*  # the executable is linked statically
    sed -i 's,/etc/share/zoneinfo,/usr/share/zoneinfo,g' "$1/lib/python$python_version"/_sysconfig*.*
    sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' "$1"/conda-meta/*.json | while read -r package; do
        [ -d "$package/info/licenses" ] || continue
        mkdir -p "$1/licenses"
        cp -R "$package/info/licenses" "$1/licenses/$(basename "$package")"
    done
}

# download_standalone_python DIRECTORY ARCHITECTURE
download_standalone_python() {
    echo "Downloading Python $python_version with uv" >&2
    rm -rf "$1" "$1.download"
    "$uv" python install --quiet --no-bin --install-dir "$1.download" "cpython-$python_version-linux-$2-gnu" \
        2>/dev/null && mv "$1.download/cpython-$python_version".*-gnu "$1"
    exit_status=$?
    rm -rf "$1.download"
    return $exit_status
}

# download_python DIRECTORY ARCHITECTURE: gets a relocatable Linux interpreter for x86_64 or aarch64.
download_python() {
    download_conda_python "$@" || download_standalone_python "$@"
}

# is_required_python EXECUTABLE
is_required_python() {
    [ "$("$1" -c 'import sysconfig; print(sysconfig.get_config_var("LDVERSION"))' 2>/dev/null)" = "$python_version" ]
}

# Prints the path of the interpreter that .python-version names, after downloading it if the system has none.
find_python() {
    downloaded_python=$tools_directory/python/bin/python$python_version
    "$uv" python find --system --no-project "$python_version" 2>/dev/null && return 0
    is_required_python "$downloaded_python" || download_python "$tools_directory/python" "$(uname -m)" || true
    is_required_python "$downloaded_python" ||
        fail "Python $python_version was not found and cannot be downloaded; install python$python_version or micromamba"
    echo "$downloaded_python"
}

# install_project EXTRA: makes .venv hold the project, editable, and the locked libraries of that extra.
install_project() {
    # The stamp is under lib/pythonX.Y, so a .venv that another version created never has it.
    stamp_file=.venv/lib/python$python_version/installed-$1
    stamp="$PWD $(cat pyproject.toml "$locks_directory"/*.txt | cksum)"
    if ! is_required_python .venv/bin/python || [ ! -d "$(dirname "$stamp_file")" ]; then
        install_build_tools
        python_path=$(find_python)
        echo "Creating .venv with $python_path" >&2
        rm -rf .venv
        "$uv" venv --quiet --python "$python_path" .venv
    fi
    [ "$(cat "$stamp_file" 2>/dev/null)" != "$stamp" ] || return 0
    install_build_tools
    echo "Installing the project with its $1 extra into .venv" >&2
    "$uv" pip install --quiet --python .venv --require-hashes --requirements "$locks_directory/build.txt" \
        --requirements pyproject.toml --extra "$1" --constraints "$locks_directory/development.txt" \
        --build-constraints "$locks_directory/build.txt" --excludes scripts/unused-libraries.txt
    "$uv" pip install --quiet --python .venv --no-deps --no-build-isolation --editable .
    echo "$stamp" >"$stamp_file"
}

# Puts mediamtx, an RTSP server that Debian does not package, on PATH.
install_mediamtx() {
    PATH=$PATH:$tools_directory/mediamtx/bin
    has_command mediamtx || create_conda_environment "$tools_directory/mediamtx" mediamtx
}

# Puts Node.js 26 or later on PATH.
install_node() {
    PATH=$tools_directory/node/bin:$PATH
    node -e 'process.exit(Number(parseInt(process.versions.node) < 26))' 2>/dev/null && return 0
    create_conda_environment "$tools_directory/node" nodejs=26 && hash -r
}

install_eslint() {
    install_node || return 1
    cmp -s scripts/package-lock.json scripts/node_modules/lock.json && return 0
    echo "Installing ESLint into scripts/node_modules" >&2
    npm ci --silent --prefix scripts >&2 && cp scripts/package-lock.json scripts/node_modules/lock.json
}
