"""Run a tuning job on a running server, and print its report."""

import argparse
import os
import re
import sys
import time
from typing import TYPE_CHECKING

from expertd.engine.protocol.errors import UserError
from expertd.server.files import read_text
from expertd.server.settings.schema import Settings
from expertd.server.settings.sources import load_settings

if TYPE_CHECKING:
    from expertd.server.cli.admin_client import AdminClient
    from expertd.tuning.jobs.job import Job

POLL_SECONDS = 0.25
BAR = "{desc}: {percentage:3.0f}%|{bar:20}| {elapsed}"

_SETTINGS = {
    "config": ("FILE", "the server's TOML file, which is read for the next four"),
    "host": ("HOST", "the server's host; by default 127.0.0.1"),
    "port": ("PORT", "the server's port; by default 8080"),
    "admin_key": ("KEY", "by default, admin.key in the state folder"),
    "state_dir": ("DIR", "the server's state folder"),
}
_EVERY_ADDRESS = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--apply",
        action="store_true",
        help="try the recommendation; keep it if it is faster, or if the size limit calls for it",
    )
    parser.add_argument(
        "--job",
        type=_job_id,
        metavar="ID|last",
        help="start no search: print this job's report, or with --apply try exactly what it recommends",
    )
    parser.add_argument(
        "--max-size-mib", type=int, metavar="N", help="the largest cache to recommend or keep"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--markdown", action="store_true", help="print the report as Markdown")
    form.add_argument("--json", action="store_true", help="print the whole job as JSON")
    server = parser.add_argument_group("finding the server", "Variables are read as `serve` reads them.")
    server.add_argument(
        "--model", "-m", metavar="NAME", help="which of the server's models, if it has several"
    )
    server.add_argument("--url", help="the server's address, in place of --host and --port")
    for name, (metavar, meaning) in _SETTINGS.items():
        server.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=meaning)


def run(args: argparse.Namespace) -> int:
    client, wanted = _connect(args), args.job
    if wanted == "last":
        wanted = _last_job(client)
    if wanted and not args.apply:  # someone else's job, which Ctrl-C leaves running
        job = _follow(client, _call(client, "GET", f"/{wanted}"))
    elif wanted:
        job = _run_job(client, f"/{wanted}/apply", {"max_size_mib": args.max_size_mib})
    else:
        job = _run_job(client, "", {"apply": args.apply, "max_size_mib": args.max_size_mib})
    if job.warning:
        print(f"expertd: warning: {job.warning}", file=sys.stderr)
    if args.json:
        print(job.model_dump_json(indent=2))
    elif job.report:
        print(_render(job, args.markdown))
    if job.status != "succeeded":
        raise UserError(
            f"job {job.id} {'failed' if job.status == 'failed' else 'was cancelled'}. {job.error}"
        )
    return 0


def _job_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]+|last", word := text.strip().lower()):
        raise argparse.ArgumentTypeError("give the id that ends a report, or `last`")
    return word


def _connect(args: argparse.Namespace) -> "AdminClient":
    from expertd.server.cli.admin_client import AdminClient

    given = {name: value for name in _SETTINGS if (value := getattr(args, name))}
    settings = load_settings(argparse.Namespace(**given))
    host = settings.host.strip("[]")
    host = _EVERY_ADDRESS.get(host, host)
    url = args.url or f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"
    return AdminClient(url, _admin_key(settings).strip(), args.model)


def _admin_key(settings: Settings) -> str:
    if settings.admin_key:
        return settings.admin_key.get_secret_value()
    if not os.path.exists(path := settings.state_dir / "admin.key"):  # noqa: PTH110
        raise UserError(
            f"there is no admin key in {path}: give the server's --config, --admin-key or --state-dir"
        )
    return read_text(path, "the admin key")


def _last_job(client: "AdminClient") -> str:
    try:
        for job in client.call("GET", "/admin/tune"):
            if job["recommendation"] and job["status"] == "succeeded":
                return str(job["id"])
    except (LookupError, TypeError):
        raise client.not_expertd() from None
    raise UserError("no job has made a recommendation yet: run `expertd tune` without --job")


def _run_job(client: "AdminClient", path: str, body: object) -> "Job":
    job = _call(client, "POST", path, body)
    try:
        return _follow(client, job)
    except KeyboardInterrupt:
        job = _call(client, "DELETE", f"/{job.id}")
        print(f"Job {job.id}: {job.status}. {job.change or 'The settings are as before.'}", file=sys.stderr)
        raise


def _render(job: "Job", markdown: bool) -> str:
    from expertd.tuning.reports.report import Report

    report, ending = Report.from_json(job.report or {}), f"This is job {job.id}."
    untried = not job.change or (job.change.outcome == "unchanged" and job.change.old != job.change.new)
    if untried and not report.contended and report.recommendation.settings != report.current.settings:
        flags = f"--job {job.id} --apply"
        ending += f" To try its recommendation, run this command with {f'`{flags}`' if markdown else flags}"
    return f"{report.render(markdown, job.change)}\n{ending}"


def _call(client: "AdminClient", method: str, path: str, body: object = None) -> "Job":
    from expertd.tuning.jobs.job import Job

    try:
        job = Job.model_validate(client.call(method, f"/admin/tune{path}", body))
    except ValueError:
        raise client.not_expertd() from None
    if not {"id", "status"} <= job.model_fields_set:
        raise client.not_expertd()
    return job


def _follow(client: "AdminClient", job: "Job") -> "Job":
    """A bar for each stage on a terminal, and a line for each elsewhere."""
    from tqdm import tqdm

    while not job.finished:
        stage = job.stage
        with tqdm(desc=stage, total=1.0, bar_format=BAR, disable=None, leave=False) as bar:
            if bar.disable:
                print(f"{stage}...", file=sys.stderr)
            while job.stage == stage and not job.finished:
                bar.update(job.progress - bar.n)
                time.sleep(POLL_SECONDS)
                job = _call(client, "GET", f"/{job.id}")
    return job
