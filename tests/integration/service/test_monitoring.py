"""Every query of the dashboard and the alert rules, against a real Prometheus that scrapes the service."""

import json
import re
import shutil
import subprocess

import httpx
import pytest
import yaml

from tests.support import scenarios
from tests.support.cluster import ROOT, find_free_port, wait_until

CONFIG_DIRECTORY = ROOT / "configs" / "cluster"


@pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is not installed")
def test_dashboard_and_alert_queries_return_data(service, tmp_path):
    scrape_config = {"job_name": "ray", "static_configs": [{"targets": [f"127.0.0.1:{service.metrics_port}"]}]}
    scrape_config["authorization"] = {"credentials": service.environment["RAY_AUTH_TOKEN"]}
    intervals = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    (tmp_path / "p.yaml").write_text(
        yaml.safe_dump(
            {
                "global": intervals,
                "rule_files": [str(CONFIG_DIRECTORY / "alerts.yaml")],
                "scrape_configs": [scrape_config],
            }
        )
    )
    address = f"127.0.0.1:{find_free_port()}"
    command = [
        "prometheus",
        f"--config.file={tmp_path}/p.yaml",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    ]

    def query_prometheus(path, **parameters):
        return httpx.get(f"http://{address}/api/v1/{path}", params=parameters).json()["data"]

    def get_rules():
        rules = query_prometheus("rules")["groups"][0]["rules"]
        print("Active alerts:", [rule["name"] for rule in rules if rule["state"] != "inactive"])
        return rules

    def has_values(query):
        return any(
            series["value"][1] != "NaN"
            for series in query_prometheus("query", query=query.replace("$__rate_interval", "1m"))["result"]
        )

    def has_values_else_send_traffic(query):
        if has_values(query):
            return True
        scenarios.send_baseline_requests(service)
        return False

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as prometheus:
        try:
            for panel in json.loads((CONFIG_DIRECTORY / "grafana.json").read_text())["panels"]:
                query = panel["targets"][0]["expr"]
                wait_until(lambda query=query: has_values_else_send_traffic(query), 40, query)
            # AppellateSilent is pending before the first scrape, and after a scrape that CPU load delayed.
            wait_until(
                lambda: {(rule["health"], rule["state"]) for rule in get_rules()} == {("ok", "inactive")},
                40,
                "inactive alerts",
            )
            assert len(get_rules()) == 7
            for rule in get_rules():  # an alert on a missing series is also inactive
                for series in re.findall(r'ray_\w+(?:{status=~?"[a-z][^}]*})?', rule["query"]):
                    wait_until(lambda series=series: has_values(series), 40, f"{series} of {rule['name']}")
        finally:
            prometheus.kill()
