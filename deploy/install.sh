#!/bin/sh
# Installs or upgrades the service: without a network from a bundle that bundle.sh built, or from a checkout.
# The box needs Debian's libportaudio2. Settings and undelivered alerts are kept.
# EXTRAS=network,tools adds extras; a bundle brings its own. EXTRAS=dashboard installs that service instead.
# With ROOT=DIRECTORY it only writes the files under that directory.
# `/opt/shout-detector/install.sh rollback` returns to the previous release.
#
# The rollout playbook runs the steps separately. Each release holds a copy of this script for `check` and `activate`.
#   build                       unpacks the bundle beside the current release, and prints the new release's name
#   check DIRECTORY             validates the settings in DIRECTORY with this release
#   activate PREVIOUS           makes this release the current one without a restart, and keeps the release PREVIOUS
#   switch RELEASE PREVIOUS     makes RELEASE the current one again, without a restart
set -eu
umask 022
source_directory=$(cd "$(dirname "$0")" && pwd -P)
root=${ROOT:-}
install_directory=$root/opt/shout-detector
current_extras=$(cat "$install_directory/current/extras" 2>/dev/null || true)
# An upgrade from a checkout keeps the extras of the current release.
extras=${EXTRAS-$(cat "$source_directory/extras" 2>/dev/null || echo "$current_extras")}
unit_directory=$root/etc/systemd/system
box_config_file=$root/etc/shout-detector/config.yaml

# select_services EXTRAS: sets the services of a release with these extras, and the settings file of the first.
select_services() {
    case $1 in
    *dashboard*) service=shout-dashboard config_name=dashboard.yaml ;;
    *) service=shout-detector config_name=config.yaml ;;
    esac
    config_file=$root/etc/shout-detector/$config_name
    # A daemon on the dashboard's machine runs from the same release, so it is checked and restarted too.
    colocated_service=
    [ $service = shout-detector ] || [ ! -e "$unit_directory/shout-detector.service" ] || colocated_service=shout-detector
}

fail() {
    echo "install.sh: $1" >&2
    exit 2
}

# install_atomically MODE SOURCE DESTINATION: a power loss leaves the old file or the new one, and never an empty one.
install_atomically() {
    install -D -m "$1" "$2" "$3.new"
    sync "$3.new"
    mv -T "$3.new" "$3"
}

verify_bundle() {
    (cd "$source_directory" && sha256sum --check --status SHA256SUMS 2>/dev/null) ||
        fail "the bundle in $source_directory is incomplete or corrupted; copy it again"
    architecture=$(cat "$source_directory/architecture")
    [ "$architecture" = "$(uname -m)" ] ||
        fail "the bundle is for $architecture, but this box is $(uname -m); run 'deploy/bundle.sh DIRECTORY $(uname -m)'"
    # Without its extra, a camera or the dashboard would fail at the next start. An explicit EXTRAS may remove one.
    [ -n "${EXTRAS+set}" ] || for extra in $(echo "$current_extras" | tr , ' '); do
        case ,$extras, in
        *,"$extra",*) ;;
        *) fail "the bundle lacks the installed extra '$extra'; build it with EXTRAS=$current_extras" ;;
        esac
    done
}

# Sets release_directory, which is deleted on exit until the trap is cleared. Each release has its own interpreter.
build_release() {
    mkdir -p "$install_directory"
    release_directory=$(mktemp -d "$install_directory/release-XXXXXX")
    trap 'rm -rf "$release_directory"' EXIT
    chmod 755 "$release_directory"
    tar --extract --gzip --no-same-owner --no-same-permissions --file "$source_directory/python.tar.gz" -C "$release_directory"
    "$release_directory/python/bin/python3" -I -m venv --without-pip "$release_directory"
    python=$release_directory/bin/python
    standard_library=$(echo "$release_directory"/python/lib/python3.??)
    # pip runs from the interpreter's own wheel, because a release never needs it again.
    "$python" -I "$(echo "$standard_library"/ensurepip/_bundled/pip-*.whl)/pip" --isolated install --quiet --no-compile \
        --disable-pip-version-check --no-index --find-links "$source_directory/wheels" \
        "$(echo "$source_directory"/wheels/shout_detector-*.whl)${extras:+[$extras]}"
    echo "$extras" >"$release_directory/extras"
    [ $service = shout-dashboard ] || "$release_directory/bin/shout-detector" devices >/dev/null
    "$python" -P -c 'from detector.model import Model; Model()'
}

finish_release() {
    # The service cannot write bytecode, and would compile its imports at every start. It imports none of the excluded files.
    "$python" -I -m compileall -qq -j 0 -x '/site-packages/(numpy/.*tests|onnxruntime/(quantization|tools|transformers))/' \
        "$standard_library" "$release_directory/lib"
    install -m 644 "$source_directory/install.sh" "$source_directory"/*.service "$release_directory"
    # The checksums identify the bundle, and mark the release as complete.
    sync -f "$release_directory"
    install_atomically 644 "$source_directory/SHA256SUMS" "$release_directory/SHA256SUMS"
}

# check_settings FILE: prints the dashboard's shared password file, if FILE still names one.
check_settings() {
    if [ $service = shout-detector ]; then
        "$release_directory/bin/shout-detector" run --check --config "$1"
        return
    fi
    "$release_directory/bin/python" -P -c '
import pathlib, sys
from detector.dashboard.server import check_dashboard_files
from detector.errors import InputError
from detector.settings.loader import load_settings
try:
    settings = load_settings(pathlib.Path(sys.argv[1]), {})
    check_dashboard_files(settings)
    print(settings.dashboard.password_file or "")
except InputError as error:
    sys.exit(str(error))' "$1"
}

# Deletes the releases that are neither the current nor the previous one.
prune_releases() {
    for directory in "$install_directory"/release-*; do
        case $(basename "$directory") in
        "$(basename "$(readlink "$install_directory/current")")" | "$(basename "$(readlink "$install_directory/previous")")") ;;
        *) rm -rf "$directory" ;;
        esac
    done
}

create_user() {
    [ -n "$root" ] || id shout-detector >/dev/null 2>&1 ||
        useradd --system --user-group --groups audio --home-dir /var/lib/shout-detector --shell /usr/sbin/nologin shout-detector
}

has_systemd() {
    [ -d "$root/run/systemd/system" ]
}

# switch_release RELEASE PREVIOUS: makes RELEASE the current one, with its units. An empty PREVIOUS keeps that link.
# The link is switched in one step, so a power loss leaves one whole release.
switch_release() {
    select_services "$(cat "$install_directory/$1/extras")"
    [ -z "$2" ] || ln -sfn "$2" "$install_directory/previous"
    ln -sfn "$1" "$install_directory/next"
    trap - EXIT
    mv -T "$install_directory/next" "$install_directory/current"
    sync "$install_directory"
    for name in $service $colocated_service; do
        [ ! -e "$install_directory/$1/$name.service" ] ||
            install_atomically 644 "$install_directory/$1/$name.service" "$unit_directory/$name.service"
    done
    # After a rollback, no earlier release is left.
    [ "$(readlink "$install_directory/previous")" != "$1" ] || rm "$install_directory/previous"
}

# activate_release PREVIOUS_RELEASE
activate_release() {
    # Releases up to 0.2.0 hold neither their units nor an installer, and a rollback needs both.
    [ ! -d "$install_directory/current" ] || for name in shout-detector.service shout-dashboard.service; do
        [ -e "$install_directory/current/$name" ] || [ ! -e "$unit_directory/$name" ] ||
            install_atomically 644 "$unit_directory/$name" "$install_directory/current/$name"
    done
    install_atomically 755 "$release_directory/install.sh" "$install_directory/install.sh"
    switch_release "$(basename "$release_directory")" "$1"
    prune_releases
    [ -z "$root" ] || return 0

    chgrp shout-detector "$config_file"
    install -d -m 700 -o shout-detector -g shout-detector /var/lib/$service
    [ $service = shout-dashboard ] || install -d -o shout-detector -g shout-detector /var/lib/$service/models
    ln -sfn "$install_directory/current/bin/shout-detector" /usr/local/bin/shout-detector
    systemctl enable --quiet $service
}

# restart_services VERB SERVICE...: fails unless each service reports that it is ready, and sets journal_command.
restart_services() {
    has_systemd || return 0
    verb=$1 journal_command=journalctl
    shift
    "$root/bin/systemctl" daemon-reload || return
    for name; do
        "$root/bin/systemctl" "$verb" "$name" || journal_command="$journal_command -u $name"
    done
    [ "$journal_command" = journalctl ]
}

# The dashboard of 0.2.0 reports no readiness, so systemctl succeeds even if it exits on a converted history.
check_service_keeps_running() {
    has_systemd && ! grep -qx Type=notify "$unit_directory/$service.service" || return 0
    journal_command="journalctl -u $service"
    process_id=$("$root/bin/systemctl" show --property MainPID --value $service)
    "$root/bin/sleep" 15
    [ "$process_id" != 0 ] && [ "$process_id" = "$("$root/bin/systemctl" show --property MainPID --value $service)" ]
}

roll_back_release() {
    release_directory=$install_directory/previous
    [ -e "$release_directory/extras" ] || fail "there is no previous release to roll back to; install a bundle instead"
    [ ! -e "$unit_directory/shout-detector.service" ] ||
        "$release_directory/bin/shout-detector" run --check --config "$box_config_file" ||
        fail "nothing was changed; correct $box_config_file for the previous release, and roll back again"
    new_release=$(readlink "$install_directory/current") old_release=$(readlink "$release_directory")
    switch_release "$old_release" ""
    if ! { restart_services restart $service $colocated_service && check_service_keeps_running; }; then
        remedy="see '$journal_command', restore the settings or the history that it needs, and roll back again"
        switch_release "$new_release" "$old_release"
        restart_services restart $service $colocated_service || fail "neither release starts; $remedy"
        fail "the previous release does not start, so the newer one runs again; $remedy"
    fi
    # A dashboard that was added to a box cannot run on the box's release.
    if [ $service = shout-detector ] && [ -e "$unit_directory/shout-dashboard.service" ]; then
        ! has_systemd || "$root/bin/systemctl" disable --now --quiet shout-dashboard
        rm "$unit_directory/shout-dashboard.service"
    fi
    echo "Rolled back to $old_release."
}

# Reuses the release that an earlier run built from this bundle.
run_build_step() {
    verify_bundle
    create_user
    for release_directory in "$install_directory"/release-*; do
        if cmp -s "$source_directory/SHA256SUMS" "$release_directory/SHA256SUMS"; then
            basename "$release_directory"
            return
        fi
    done
    prune_releases
    build_release >&2
    finish_release >&2
    trap - EXIT
    basename "$release_directory"
}

install_from_checkout() {
    work_directory=$(mktemp -d)
    trap 'rm -rf "$work_directory"' EXIT
    EXTRAS=$extras TOOLS_DIRECTORY=${TOOLS_DIRECTORY:-$work_directory/tools} \
        sh "$source_directory/bundle.sh" "$work_directory/bundle" >/dev/null
    sh "$work_directory/bundle/install.sh"
}

install_from_bundle() {
    verify_bundle
    build_release
    [ -z "$colocated_service" ] || "$release_directory/bin/shout-detector" run --check --config "$box_config_file" ||
        fail "nothing was changed; correct $box_config_file, and install again"
    shared_password_file=
    is_first_install=$([ -e "$config_file" ] || echo yes)
    if [ -n "$is_first_install" ]; then
        install_atomically 640 "$source_directory/$config_name" "$config_file"
    else
        # A working service is not restarted into a release that rejects its settings.
        shared_password_file=$(check_settings "$config_file") ||
            fail "nothing was changed; correct $config_file, and install again"
    fi
    finish_release
    create_user
    activate_release "$(readlink "$install_directory/current" || true)"
    if [ -n "$shared_password_file" ]; then
        echo "The dashboard was not restarted: this release has no shared password, and does not start without accounts. Now run:"
        echo "  sudo shout-detector accounts add NAME --config $config_file    # for each person"
        echo "  sudo systemctl restart $service    # after removing password_file from the section dashboard"
    fi
    if [ -n "$shared_password_file" ]; then set -- $colocated_service; else set -- $service $colocated_service; fi
    restart_services try-restart "$@" ||
        fail "the service does not start; see '$journal_command', or run 'sudo $install_directory/install.sh rollback'"
    if [ -n "$is_first_install" ] && [ -z "$root" ]; then
        echo "Installed. Edit $config_file, then run:"
        [ $service = shout-dashboard ] || echo "  sudo -u shout-detector shout-detector doctor --config $config_file"
        echo "  sudo systemctl start $service"
    fi
}

[ -n "$root" ] || [ "$(id -u)" = 0 ] || fail "it needs root; run it with sudo"
release_directory=$source_directory
select_services "$extras"
case ${1:-} in
"") if [ -e "$source_directory/bundle.sh" ]; then install_from_checkout; else install_from_bundle; fi ;;
build) run_build_step ;;
check) check_settings "$2/$config_name" ;;
activate) activate_release "$2" ;;
switch) switch_release "$2" "$3" ;;
rollback) roll_back_release ;;
*) fail "the argument '$1' is unknown; give 'rollback', or none" ;;
esac
