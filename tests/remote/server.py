"""A real NDIF on loopback: its API, Ray, Redis and an object store."""

import contextlib
import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

from huggingface_hub import constants

from support import ROOT

HOST = "http://127.0.0.1:8001"
PREFIX = ROOT / "build" / "ndif"

# Each of these stops some traffic to the outside. Keep them all, even in a closed network.
CLOSED = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NDIF_HOST": HOST,
    "NDIF_INFLUX_ENABLED": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": f"{HOST}/ping",  # Ray reports once even when told not to
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else it finds its address by probing a public one
    "RAY_GRAFANA_HOST": "DISABLED",
}
WIRING = {
    "NDIF_REDIS_URL": "redis://127.0.0.1:6379",
    "NDIF_RAY_ADDRESS": "ray://127.0.0.1:10001",
    "NDIF_OBJECT_STORE_URL": "http://127.0.0.1:9000",
    **dict.fromkeys(["NDIF_OBJECT_STORE_ACCESS_KEY", "NDIF_OBJECT_STORE_SECRET_KEY"], "test"),
    **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "test"),
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # or on a busy machine the models would hardly run
    "RAY_OVERRIDE_RESOURCES": json.dumps(
        {"CPU": 2, "GPU": 1, "cuda_memory_bytes": 2**34, "object_store_memory": 2**28}
    ),
    "NDIF_MODEL_IMPORT_PATH": "cpu_deployment.Model",
    "NDIF_CONTROLLER_IMPORT_PATH": "cpu_deployment.Controller",
    "NDIF_AUTOSCALING_MAX_REPLICAS": "1",
    "NDIF_STATUS_TTL_S": "2",  # or else /status would omit, for a minute, a model that has just been deployed
    "NDIF_SANDBOX_POOL_SIZE": "1",
    "NDIF_DEFAULT_DTYPE": "float32",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Imported once for all sandboxes, and once for all commands.
LIBRARIES = [
    "transformers.pipelines",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gemma3", "gpt2", "llama")),
]
SERVICES = f"""
PYTHONHASHSEED=0 python -m forks $HOME/sandboxes ndif.services.ray.sandbox.nns {" ".join(LIBRARIES)} >/dev/null &
ray get-auth-token --generate >/dev/null
redis-server --bind 127.0.0.1 --save '' &
moto_server --host 127.0.0.1 --port 9000 &
ndif start --foreground ray &
NNSIGHT_CONFIG=$HOME/api.yaml ndif start --foreground api &
wait -n
"""


def await_connection(process, host):
    deadline = time.monotonic() + 240
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{host}/connected", timeout=5):
            return
        time.sleep(0.5)
    raise RuntimeError(f"NDIF did not start: see {PREFIX / 'server.log'}")


class Server:
    def __init__(self):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run these tests with make test-remote"
        self.process = None

    def ensure(self, **defaults):
        """Be up, and deploy new models with these of the controller's defaults. A deployed one stays as it is."""
        if not self.process:
            self._start()
        Path(self.home.name, "defaults.json").write_text(json.dumps(defaults))

    @contextlib.contextmanager
    def asking_for_keys(self):
        """Give the address of a second API to this server, which checks keys."""
        host = "http://127.0.0.1:8002"
        settings = {
            "NDIF_POSTGRES_URL": "postgresql://127.0.0.1:9/keys",
            "NNSIGHT_CONFIG": f"{self.home.name}/api.yaml",
        }
        command = [PREFIX / "bin" / "uvicorn", "ndif.services.api.app:app", "--port", "8002"]
        with subprocess.Popen(command, env=self.environment | settings) as process:
            try:
                await_connection(process, host)
                yield host
            finally:
                process.kill()

    def _start(self):
        self.home = tempfile.TemporaryDirectory(prefix="ndif")
        home = Path(self.home.name)
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray probes cloud metadata addresses
        (home / "api.yaml").write_text("APP: {PYMOUNT: false}")  # nnsight's .save on every object breaks anyio
        paths = {
            "HOME": home,
            "PATH": f"{PREFIX}/bin:/usr/bin:/bin",
            "PYTHONPATH": Path(__file__).parent,
            "HUGGINGFACE_HUB_CACHE": constants.HF_HUB_CACHE,
            "NDIF_HOME": home / "ndif",
            "NDIF_RAY_TEMP_DIR": home / "ray",
        }
        # One process namespace holds it all. `ndif stop` would kill Ray's processes by name, whoever's they are.
        command = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c", SERVICES]
        self.environment = CLOSED | WIRING | paths
        with (PREFIX / "server.log").open("w") as log:
            self.process = subprocess.Popen(command, env=self.environment, cwd=home, stdout=log, stderr=log)
        await_connection(self.process, HOST)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None
            time.sleep(1)  # for the kernel to end the rest of the namespace
            self.home.cleanup()
