import os
import subprocess
from pathlib import Path

from tests.support.cluster import BIN


def test_schemathesis_finds_no_server_error(service, tmp_path):
    command = [BIN / "schemathesis", "run", f"{service.url}/openapi.json", "-H", f"Authorization: Bearer {service.key}"]
    command += ["--checks", "not_a_server_error", "--seed", "1", "--phases", "fuzzing", "-n", "30"]
    command += ["--request-timeout", "60", "--suppress-health-check", "all", "--generation-database", "none"]
    hook_variables = {"SCHEMATHESIS_HOOKS": "fuzzing_hooks", "PYTHONPATH": str(Path(__file__).parent)}
    process = subprocess.run(
        command, cwd=tmp_path, env=os.environ | hook_variables, capture_output=True, text=True, timeout=240
    )
    assert process.returncode == 0, process.stdout[-4000:]
