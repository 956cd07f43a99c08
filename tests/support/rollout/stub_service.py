"""Substitutes the daemon and the dashboard: it connects with the machine's certificate, and serves /health.

Each line `VERSION PROBLEM` in the file `faults` of the machine's root gives that version, or `*`, a problem.
"""

import contextlib
import os
import re
import select
import socket
import ssl
import sys

VERSION = "0"
MQTT_CONNECT = b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01x"


def read_text(path):
    with contextlib.suppress(FileNotFoundError), open(path) as file:
        return file.read()
    return ""


def connect_broker(context, port):
    with contextlib.suppress(OSError):
        connection = context.wrap_socket(socket.create_connection(("127.0.0.1", port)), server_hostname="127.0.0.1")
        connection.sendall(MQTT_CONNECT)
        if connection.recv(4) == b"\x20\x02\x00\x00":
            return connection
    return None


def send_response(listener, problems):
    with listener.accept()[0] as client:
        if b"/health" in client.recv(4096):
            body = '{"problems": {' + ", ".join(f'"{code}": ""' for code in problems if ":" not in code) + "}}"
        else:
            line = 'shout_detector_microphone_up{{microphone="{}"}} {}.0\n'
            body = "".join(line.format(name, int(f"down:{name}" not in problems)) for name in ("front", "rear"))
        client.sendall(f"HTTP/1.0 200 OK\r\n\r\n{body}".encode())


def run_service(root):
    def list_faults():
        return re.findall(rf"(?m)^(?:\*|{VERSION}) (.*)", read_text(f"{root}/faults"))

    if "crash" in list_faults():
        sys.exit(1)
    os.chdir(f"{root}/etc/shout-detector")
    config = read_text("config.yaml") or read_text("dashboard.yaml")
    context = ssl.create_default_context(cafile="ca.pem")
    context.load_cert_chain("client.pem", "client.key")
    broker_port = int(re.search(r"broker: .*:(\d+)", config)[1])
    listeners = [socket.create_server(("127.0.0.1", int(port))) for port in re.findall(r"metrics: .*:(\d+)", config)]
    connection = connect_broker(context, broker_port)
    with open(f"{root}/status", "w") as file:
        print("degraded" if list_faults() else "online", *list_faults(), file=file)
    if process_id := os.fork():
        print(process_id)
        return
    os.close(1)
    while True:
        readable = select.select([*listeners, *filter(None, [connection])], [], [], None if connection else 0.2)[0]
        if not connection or connection in readable:
            connection = connect_broker(context, broker_port)
        for listener in set(listeners).intersection(readable):
            send_response(listener, list_faults() + ([] if connection else ["broker_unreachable"]))


if __name__ == "__main__":
    if sys.argv[1] == "run":
        sys.exit("input is rejected" if "input: rejected" in read_text(sys.argv[-1]) else 0)
    elif sys.argv[1] != "devices":
        run_service(sys.argv[1])
