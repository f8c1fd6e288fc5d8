"""The files under deploy/, checked by the programs that read them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from bench.servers import ROOT
from deploy.grafana import generate
from expertd.server.settings import Settings
from tests.tools import run, tool

DEPLOY = ROOT / "deploy"


def read(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def compose(*files, **variables):
    command = [tool("docker-compose"), "--env-file", os.devnull, *(f"--file={name}" for name in files)]
    env = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(
        [*command, "config", "--format=json"], cwd=DEPLOY, env=env, capture_output=True, text=True
    )


def test_the_committed_dashboards_are_what_the_generator_writes():
    committed = {path.name: path.read_text() for path in generate.FOLDER.iterdir()}
    assert committed == generate.files(), "run python -m deploy.grafana.generate"


@pytest.mark.parametrize("text", generate.files().values(), ids=generate.files())
def test_each_panel_has_a_unit_and_advice_and_follows_the_variables(text):
    for panel in json.loads(text)["panels"]:
        assert panel["fieldConfig"]["defaults"]["unit"]
        assert len(panel["description"].split(". ")) > 1
        assert panel["datasource"]["uid"] == "${datasource}"
        for target in panel["targets"]:
            assert target["expr"].count("expertd_") == target["expr"].count('instance=~"$instance"')


def test_promtool_accepts_the_config():
    assert "alerts.yaml" in run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yaml")


def test_each_alert_is_shown_firing_and_quiet():
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yaml")
    (group,) = read("prometheus/alerts.yaml")["groups"]
    checks = [c for case in read("prometheus/alerts.test.yaml")["tests"] for c in case["alert_rule_test"]]
    shown = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    alerts = [rule["alert"] for rule in group["rules"] if "alert" in rule]
    assert shown == {(alert, firing) for alert in alerts for firing in (True, False)}


def test_compose_has_no_default_password():
    refusal = compose("compose.yaml")
    assert refusal.returncode != 0
    assert "GRAFANA_PASSWORD" in refusal.stderr


@pytest.mark.parametrize(("more", "target"), [((), "cuda"), (("compose.cpu.yaml",), "cpu")])
def test_compose_describes_the_stack(more, target):
    done = compose("compose.yaml", *more, GRAFANA_PASSWORD="chosen", EXPERTD_ARGS="serve a.gguf -c 512")
    assert done.returncode == 0, done.stderr
    services = json.loads(done.stdout)["services"]
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")
    expertd = services.pop("expertd")
    assert expertd["command"] == ["serve", "a.gguf", "-c", "512"]
    assert expertd["ulimits"]["memlock"] == -1
    assert expertd["build"]["target"] == target
    assert f" AS {target}\n" in (ROOT / "Dockerfile").read_text()
    assert ("deploy" in expertd) == (target == "cuda")
    assert all(re.search(r":v?\d+\.\d+\.\d+$", service["image"]) for service in services.values())


def test_kustomize_builds_parts_that_find_each_other():
    built = yaml.safe_load_all(run("kustomize", "build", DEPLOY / "kubernetes"))
    parts = {part["kind"]: part for part in built}
    pod = parts["StatefulSet"]["spec"]["template"]
    (container,), monitor = pod["spec"]["containers"], parts["PodMonitor"]["spec"]
    labels = pod["metadata"]["labels"]
    assert labels == monitor["selector"]["matchLabels"] == parts["Service"]["spec"]["selector"]
    assert labels[monitor["jobLabel"]] == read("prometheus/prometheus.yaml")["scrape_configs"][0]["job_name"]
    assert monitor["podMetricsEndpoints"][0]["port"] == container["ports"][0]["name"]
    assert container["envFrom"][0]["configMapRef"]["name"] == parts["ConfigMap"]["metadata"]["name"]
    variables = {f"EXPERTD_{name.upper()}" for name in Settings.model_fields}
    assert parts["ConfigMap"]["data"].keys() <= variables
    assert pod["spec"]["enableServiceLinks"] is False
    assert container["resources"]["limits"]["nvidia.com/gpu"] == 1


def test_systemd_accepts_the_unit_and_rates_it_hardened(tmp_path):
    unit, text = tmp_path / "expertd.service", (DEPLOY / "systemd/expertd.service").read_text()
    unit.write_text(text.replace("/opt/expertd", sys.prefix))  # the program must exist
    checked = subprocess.run([tool("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert unit.name not in checked.stderr  # a misspelt setting is only a warning
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", unit)
