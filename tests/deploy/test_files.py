"""The files under deploy/, checked by the programs that read them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from bench.harness.servers import ROOT
from deploy.grafana import generate
from expertd.engine.client.process import EXIT_GRACE_SECONDS, SAVING_SECONDS
from expertd.engine.native import wheels
from expertd.server.middleware.connection_limit import OPEN_FILES
from expertd.server.settings.schema import Settings
from tests.tools import background, run, tool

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


def test_promtool_accepts_the_config(tmp_path):
    config = shutil.copytree(DEPLOY / "prometheus", tmp_path / "etc") / "prometheus.yaml"
    config.write_text(config.read_text().replace("/run/secrets", str(tmp_path)))
    for secret in read("compose.yaml")["services"]["prometheus"]["secrets"]:
        (tmp_path / secret).touch()
    assert "alerts.yaml" in run("promtool", "check", "config", config)


def test_each_scraper_is_given_the_servers_metrics_key():
    stack, variable = read("compose.yaml"), "EXPERTD_METRICS_KEY"
    (job,) = read("prometheus/prometheus.yaml")["scrape_configs"]
    assert stack["secrets"][Path(job["authorization"]["credentials_file"]).name] == {"environment": variable}
    assert any(
        each.startswith(f"{variable}=${{{variable}:?") for each in stack["services"]["expertd"]["environment"]
    )
    (container,) = read("kubernetes/statefulset.yaml")["spec"]["template"]["spec"]["containers"]
    (endpoint,) = read("kubernetes/podmonitor.yaml")["spec"]["podMetricsEndpoints"]
    assert endpoint["authorization"]["credentials"] == container["envFrom"][1]["secretRef"] | {
        "key": variable
    }


def test_each_alert_is_shown_firing_and_quiet():
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts.test.yaml")
    (group,) = read("prometheus/alerts.yaml")["groups"]
    checks = [c for case in read("prometheus/alerts.test.yaml")["tests"] for c in case["alert_rule_test"]]
    shown = {(check["alertname"], bool(check["exp_alerts"])) for check in checks}
    alerts = [rule["alert"] for rule in group["rules"] if "alert" in rule]
    assert shown == {(alert, firing) for alert in alerts for firing in (True, False)}


def test_compose_has_no_default_password():
    refusal = compose("compose.yaml", EXPERTD_METRICS_KEY="chosen")
    assert refusal.returncode != 0
    assert "GRAFANA_PASSWORD" in refusal.stderr


@pytest.mark.parametrize(("more", "target"), [((), "cuda"), (("compose.cpu.yaml",), "cpu")])
def test_compose_describes_the_stack(more, target):
    secrets = {"GRAFANA_PASSWORD": "chosen", "EXPERTD_METRICS_KEY": "another"}
    done = compose("compose.yaml", *more, **secrets, EXPERTD_ARGS="serve a.gguf -c 512")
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


def unit_settings(name):
    settings = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)$", (DEPLOY / "systemd" / name).read_text(), re.MULTILINE):
        settings[key].append(value)
    return settings


def test_systemd_accepts_the_units_and_rates_the_server_hardened(tmp_path):
    for source in (DEPLOY / "systemd").iterdir():  # the program must exist
        (tmp_path / source.name).write_text(source.read_text().replace("/opt/expertd", sys.prefix))
    units = sorted(tmp_path.iterdir())
    checked = subprocess.run([tool("systemd-analyze"), "verify", *units], capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert not any(unit.name in checked.stderr for unit in units)  # a misspelt setting is only a warning
    run("systemd-analyze", "security", "--offline=true", "--threshold=25", tmp_path / "expertd.service")


def test_a_reload_sends_the_server_sighup():
    (command,) = unit_settings("expertd.service")["ExecReload"]
    with background("sleep", 60) as server:
        subprocess.run(shlex.split(command), env={"MAINPID": str(server.pid)}, check=True)
        assert server.wait() == -signal.SIGHUP


def test_the_units_use_only_specifiers_that_ubuntu_22_04_knows():
    for unit in (DEPLOY / "systemd").iterdir():
        assert set(re.findall("%(.)", unit.read_text())) <= set("CELS")  # %d came with systemd 251


def test_nvidias_devices_are_made_first_and_outside_the_device_policy():
    server = unit_settings("expertd.service")
    assert not server["ExecStartPre"]  # it would run under the policy, even with "+"
    for key in ("Wants", "After"):
        assert "expertd-nvidia.service" in " ".join(server[key]).split()
    first = unit_settings("expertd-nvidia.service")
    assert first["Type"] == ["oneshot"]  # any other type would let the server start before it ends
    assert not first["DevicePolicy"] + first["DeviceAllow"]
    assert {"-nvidia-smi -L", "-nvidia-modprobe -u -c 0"} <= set(first["ExecStart"])


def test_the_files_allow_the_open_files_that_the_server_asks_for():
    assert unit_settings("expertd.service")["LimitNOFILE"] == [str(OPEN_FILES)]
    assert read("compose.yaml")["services"]["expertd"]["ulimits"]["nofile"] == OPEN_FILES


def test_the_files_wait_for_a_stop_that_saves_conversations():
    longest = Settings.model_fields["shutdown_seconds"].default + EXIT_GRACE_SECONDS + SAVING_SECONDS
    pod = read("kubernetes/statefulset.yaml")["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > longest + int(pause)
    assert int(*unit_settings("expertd.service")["TimeoutStopSec"]) > longest
    assert int(read("compose.yaml")["services"]["expertd"]["stop_grace_period"].removesuffix("s")) > longest


def test_the_cuda_image_states_and_enforces_its_driver_floor():
    dockerfile = (ROOT / "Dockerfile").read_text()
    last_stage = dockerfile.partition("FROM runtime AS cuda\n")[2]
    assert "ARG DRIVER_CUDA\n" in last_stage
    assert 'NVIDIA_REQUIRE_CUDA="cuda>=${DRIVER_CUDA}"' in last_stage
    assert "ARG DRIVER_CUDA=12.4\n" in dockerfile
    assert "driver 550 or later" in (ROOT / "docs/operations.md").read_text()
    assert f"nvidia/cuda:{wheels.CUDA}." in dockerfile
    architectures = wheels.CUDA_ARCHITECTURES.split(";")
    assert {"75", "80", "86", "89", "90"} <= {name.removesuffix("-real") for name in architectures}


@pytest.mark.parametrize(("arguments", "folder"), [((), ".local"), (("PREFIX=~/apps",), "apps")])
def test_the_install_plan_skips_the_bindings_compile_and_links_the_command(tmp_path, arguments, folder):
    """bench/installs.py carries it out."""
    command = [tool("make"), "--dry-run", "install-cli", *arguments]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    plan = subprocess.check_output(command, cwd=ROOT, env=env, text=True).splitlines()
    venv = tmp_path / folder / "lib/expertd"
    assert f"python3 -m venv {venv}" in plan
    bindings, expertd = (line for line in plan if "pip install" in line)
    assert re.fullmatch(rf"CMAKE_ARGS=-DLLAMA_BUILD=OFF {venv}/bin/pip .* llama-cpp-python", bindings)
    assert expertd.endswith(" .")
    assert f"ln -sf {venv}/bin/expertd {tmp_path / folder}/bin/expertd" in plan
