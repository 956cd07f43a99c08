"""A PulseAudio server whose only source appears to the real PortAudio as a microphone."""

import contextlib
import os
import shutil
import subprocess
import tempfile

from tests.support.machine import require_program, wait_until

RATE_HZ = 48_000
ALSA_ORDER = ("front-left", "front-right", "rear-left", "rear-right", "front-center", "lfe", "side-left", "side-right")


class VirtualMicrophone(contextlib.AbstractContextManager):
    def __init__(self, channels=1):
        self._channel_options = (
            f"channels={channels} channel_map={','.join(ALSA_ORDER[:channels]) if channels > 1 else 'mono'}"
        )
        self._directory = tempfile.mkdtemp()  # pytest's paths exceed the length limit of a Unix socket
        self.environment = {"PULSE_SERVER": f"unix:{self._directory}/socket"}
        self._server_environment = (
            os.environ | self.environment | {"HOME": self._directory, "XDG_RUNTIME_DIR": self._directory}
        )
        self._server_environment |= dict.fromkeys(("DBUS_SESSION_BUS_ADDRESS", "DBUS_SYSTEM_BUS_ADDRESS"), "disabled:")
        self._players = []
        self.start()

    def start(self):
        flags = ["daemonize=no", "exit-idle-time=-1", "use-pid-file=no", "realtime=no", "disable-shm=yes"]
        modules = [
            f"module-native-protocol-unix socket={self._directory}/socket auth-anonymous=1 auth-cookie-enabled=0",
            f"module-null-sink sink_name=mic rate={RATE_HZ} {self._channel_options} format=s16le norewinds=1",
        ]
        command = [
            require_program("pulseaudio"),
            "-n",
            *(f"--{flag}" for flag in flags),
            *(f"--load={name}" for name in modules),
        ]
        self.server = subprocess.Popen(command, env=self._server_environment, stderr=subprocess.DEVNULL)
        wait_until(
            lambda: (
                subprocess.run(
                    [require_program("pactl"), "info"], env=self._server_environment, capture_output=True
                ).returncode
                == 0
            )
        )

    def play(self, path):
        command = [require_program("paplay"), "--device=mic", "--latency-msec=300", "--no-remap", path]
        self._players.append(subprocess.Popen(command, env=self._server_environment, stderr=subprocess.DEVNULL))
        return self._players[-1]

    @contextlib.contextmanager
    def open_recording(self, latency_ms):
        """Yield a pipe of the microphone's signal: 16-bit mono at RATE_HZ."""
        command = [
            require_program("parec"),
            "--device=mic.monitor",
            "--format=s16le",
            f"--rate={RATE_HZ}",
            "--channels=1",
        ]
        command.append(f"--latency-msec={latency_ms}")
        with subprocess.Popen(command, env=self._server_environment, stdout=subprocess.PIPE) as recorder:
            try:
                yield recorder.stdout
            finally:
                recorder.kill()

    def wait_until_recorded(self, duration_s):
        """Wait for `duration_s` on the server's sample clock, which lags the wall clock on a busy machine."""
        with self.open_recording(200) as pipe:
            pipe.read(round(duration_s * RATE_HZ) * 2)

    def stop_playing(self):
        for player in self._players:
            player.kill()
            player.wait()

    def kill(self):
        self.stop_playing()
        self.server.kill()
        self.server.wait()

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._directory)
