"""Fleet files, snapshots of the output, and the certificates that release 0.2.0 made."""

import subprocess

from tests.support.machine import require_program

MINIMAL_FLEET = """\
format: 1
shore: {host: shore.example.org}
defaults: {remote_control: true}
trains:
  - {name: T01, broker_host: 10.0.0.1, carriages: [1, 2, 3]}
"""
SECOND_TRAIN = "  - {name: T02, broker_host: 10.0.0.1, carriages: [1]}\n"
LEGACY_AUTHORITY_EXTENSIONS = ("basicConstraints=critical,CA:TRUE,pathlen:0", "keyUsage=critical,keyCertSign,cRLSign")
LEGACY_CLIENT_EXTENSIONS = (
    "extendedKeyUsage=clientAuth",
    "authorityKeyIdentifier=keyid",
    "basicConstraints=critical,CA:FALSE",
    "keyUsage=critical,digitalSignature",
)


def read_files(directory):
    """Return the content and the modification time of each file below `directory`, by its relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def create_legacy_authority(directory, name):
    """Create `directory`/authorities/`name` with the OpenSSL options of certificates.sh."""
    stem = directory / "authorities" / name
    _run_openssl(stem, f"shout-detector authority {name}", LEGACY_AUTHORITY_EXTENSIONS, "-days", "7300")


def create_legacy_client(directory, authority, common_name, client_directory):
    """Issue a certificate into `client_directory` as certificates.sh did, and return its TLS settings."""
    ca_file, stem = directory / "authorities" / f"{authority}.pem", client_directory / "client"
    issuer_options = ("-CA", ca_file, "-CAkey", ca_file.with_suffix(".key"))
    _run_openssl(stem, common_name, LEGACY_CLIENT_EXTENSIONS, "-days", "825", *issuer_options)
    (client_directory / "ca.pem").write_bytes(ca_file.read_bytes())
    return {"ca_file": client_directory / "ca.pem", "cert_file": f"{stem}.pem", "key_file": f"{stem}.key"}


def _run_openssl(stem, common_name, extensions, *options):
    stem.parent.mkdir(parents=True, exist_ok=True)
    command = [require_program("openssl"), "req", "-config", "/dev/null", "-x509", "-noenc", *options]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-subj", f"/CN={common_name}"]
    command += ["-keyout", f"{stem}.key", "-out", f"{stem}.pem"]
    command += [word for text in ("subjectKeyIdentifier=hash", *extensions) for word in ("-addext", text)]
    subprocess.run(command, check=True, capture_output=True)
