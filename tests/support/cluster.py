"""A real Ray cluster on loopback that runs `serve run`. It kills only the processes that it started."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from shutil import rmtree

import httpx
import psutil
import yaml

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
# Imports of this project are blocked, to simulate a client that has only Ray installed.
_HANDLE_CLIENT_SCRIPT = """
import json, sys
sys.modules["deployments"] = sys.modules["graph"] = None
import ray
from ray import serve
ray.init(log_to_driver=False, logging_level="error")
handle = serve.get_app_handle("appellate")
def evaluate(expression):
    try:
        return eval(expression)
    except ValueError as error:
        return "ValueError: " + str(error).splitlines()[-1]
print(json.dumps([evaluate(expression) for expression in json.load(sys.stdin)]))
"""
_START_NODES_SCRIPT = """
import json, pathlib, signal, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
nodes = [cluster.add_node(**node) for node in json.loads(sys.argv[1])]
pathlib.Path(sys.argv[2]).write_text(json.dumps([node.all_processes["raylet"][0].process.pid for node in nodes]))
signal.pause()
"""


def find_free_port():
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        return probe_socket.getsockname()[1]


def wait_until(condition, timeout_s=120, description="the condition"):
    """Poll `condition()` and return its first truthy value. Raise TimeoutError after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError, json.JSONDecodeError):
            if result := condition():
                return result
        time.sleep(0.25)
    raise TimeoutError(f"timed out after {timeout_s} s waiting for {description}")


def build_loopback_environment(home):
    """Return an environment in which Ray neither queries the cloud metadata service nor uses an external address."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    inherited_variables = {
        key: value for key, value in os.environ.items() if not key.startswith(("APPELLATE_", "RAY_"))
    }
    return inherited_variables | {
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "HOME": str(home),
        "RAY_TMPDIR": str(home),  # otherwise the next `serve run` hangs on this cluster's stale address file
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }


class Cluster:
    """A context manager that starts the Ray nodes and deploys `config`.

    With `config=None`, `directory` must already hold a serve_config.yaml and the files that it names.
    """

    def __init__(
        self,
        directory,
        config=None,
        *,
        key=None,
        gpus=0,
        cpus=2,
        workers=0,
        use_haproxy=True,
        bin_directory=BIN,
        env=None,
    ):
        self.directory = Path(directory)
        self.key = key
        self.initial_config = config
        self._bin_directory = bin_directory
        self._use_haproxy = use_haproxy
        self._gpu_count = gpus
        self._cpu_count = cpus
        self._worker_count = workers
        self._home = Path(tempfile.mkdtemp(prefix="appellate-"))  # short, since Unix socket paths have a length limit
        self.port = find_free_port()
        self.metrics_port = find_free_port()
        self._gcs_port = find_free_port()
        min_ingress_port = 20000 + self.port % 450 * 20
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = build_loopback_environment(self._home) | {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ADDRESS": f"127.0.0.1:{self._gcs_port}",
            # Serve binds with SO_REUSEPORT, so on the default ports another local cluster would get some requests.
            "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(find_free_port()),
            "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(min_ingress_port),
            "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(min_ingress_port + 20),
            "RAY_SERVE_HAPROXY_STATS_PORT": str(find_free_port()),
            "RAY_SERVE_HAPROXY_METRICS_PORT": str(find_free_port()),
            "RAY_metrics_report_interval_ms": "2000",
            **({"APPELLATE_API_KEY": key} if key else {}),
            **(env or {}),
        }
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=self.headers, timeout=200)
        self.log = self.directory / "terminal.log"
        self._root_processes = []
        self.nodes = []

    def __enter__(self):
        try:
            self._start_nodes()
            self.deploy(self.initial_config)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.http.close()
        self.kill(self.list_processes())
        rmtree(self._home, ignore_errors=True)

    def _spawn(self, program, *args):
        with self.log.open("a") as log_file:
            process = psutil.Popen(
                [self._bin_directory / program, *args],
                cwd=self.directory,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                # A background job inherits SIG_IGN for SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._root_processes.append(process)

    def _start_nodes(self):
        node_options = {"num_cpus": self._cpu_count, "num_gpus": self._gpu_count, "object_store_memory": 200 << 20}
        head_options = node_options | {
            "gcs_server_port": self._gcs_port,
            "metrics_export_port": self.metrics_port,
            "temp_dir": f"{self._home}/ray",
            "include_dashboard": False,
        }
        all_options = [head_options] + [node_options] * self._worker_count
        pid_file = self._home / "raylets.json"
        self._spawn("python", "-c", _START_NODES_SCRIPT, json.dumps(all_options), pid_file)
        pids = wait_until(lambda: pid_file.exists() and json.loads(pid_file.read_text()), 60, f"Ray ({self.log})")
        self.nodes = list(map(psutil.Process, pids))

    def deploy(self, config):
        """Start a `serve run` that deploys `config`, without waiting for it."""
        serve_file = self.directory / "serve_config.yaml"
        source_file = serve_file if config is None else ROOT / "serve_config.yaml"
        serve_config = yaml.safe_load(source_file.read_text())
        serve_config["http_options"]["port"] = self.port
        serve_config["proxy_location"] = "HeadOnly"  # the nodes share this machine's ports
        if not self._use_haproxy:
            del serve_config["controller_options"]
        if config is not None:
            (self.directory / "models.yaml").write_text(
                yaml.safe_dump({"state_dir": "state", **config}, sort_keys=False)
            )
            serve_config["applications"][0]["args"] = {"config": "models.yaml", "release": len(self._root_processes)}
        serve_file.write_text(yaml.safe_dump(serve_config))
        self._spawn("serve", "run", "serve_config.yaml")

    def interrupt(self):
        """Send SIGINT to the latest `serve run`, and return that process."""
        self._root_processes[-1].send_signal(signal.SIGINT)
        return self._root_processes[-1]

    def get_health(self):
        return self.http.get("/health").json()["models"]

    def wait_until_ready(self, timeout_s=300):
        """Wait until no model is in the state "starting", and return self."""

        def has_started():
            assert self._root_processes[-1].poll() is None, f"`serve run` exited:\n{self.log.read_text()}"
            assert "cannot start" not in self.log.read_text(), self.log.read_text()
            return all(model["state"] != "starting" for model in self.get_health().values())

        wait_until(has_started, timeout_s, f"start-up ({self.log})")
        return self

    def post(self, path, body):
        """POST JSON, assert status 200, and return the parsed reply."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def run_command(self, *args, check=True):
        """Run the `appellate` CLI against this cluster, and return the completed process."""
        command = [self._bin_directory / "appellate", *map(str, args), "--url", self.url]
        process = subprocess.run(command, env=self.environment, capture_output=True, text=True, timeout=600)
        assert not check or process.returncode == 0, process.stderr
        return process

    def call_handle(self, *expressions, python=sys.executable):
        """Evaluate `expressions` in a subprocess, with `handle` bound to the Serve handle. Return their values."""
        options = {"env": self.environment, "cwd": self._home, "capture_output": True, "text": True, "timeout": 300}
        process = subprocess.run([python, "-c", _HANDLE_CLIENT_SCRIPT], input=json.dumps(expressions), **options)
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout.splitlines()[-1])

    def list_processes(self, roots=None):
        """Return `roots` (by default, all that this cluster spawned) and their descendants."""
        processes = []
        for root in roots or self._root_processes:
            with suppress(psutil.NoSuchProcess):
                processes += [root, *root.children(recursive=True)]
        return processes

    def find_replicas(self, deployment, roots=None):
        """Return the replica processes of `deployment`."""
        replicas = []
        for process in self.list_processes(roots):
            with suppress(psutil.Error):
                title = " ".join(process.cmdline()).split(" ")[0].split(".")[0]
                if title == f"ray::ServeReplica:appellate:{deployment}":
                    replicas.append(process)
        return replicas

    def measure_memory_mb(self):
        """Return the total RSS of the cluster's processes, excluding shared pages."""
        total_bytes = 0
        for process in self.list_processes():
            with suppress(psutil.Error):
                info = process.memory_info()
                total_bytes += info.rss - getattr(info, "shared", 0)
        return total_bytes / 2**20

    def read_metric(self, name, **labels):
        """Return the values of all exported samples of metric `name` that have `labels`."""
        from prometheus_client.parser import text_string_to_metric_families

        headers = {"authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        response = httpx.get(f"http://127.0.0.1:{self.metrics_port}/metrics", headers=headers).raise_for_status()
        families = text_string_to_metric_families(response.text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"ray_{name}"]
        return [sample.value for sample in samples if labels.items() <= sample.labels.items()]

    def read_ray_logs(self):
        files = (self._home / "ray" / "session_latest" / "logs").rglob("*")
        return "".join(path.read_text(errors="replace") for path in files if path.is_file())

    @staticmethod
    def kill(processes):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
