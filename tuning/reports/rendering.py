"""Tables and a report's figures as plain text or Markdown."""

from collections.abc import Sequence

from expertd.engine.protocol.config import VALUE, CacheSettings
from expertd.tuning.reports.figures import FittedSpeeds, Prediction, Workload


def render_table(rows: Sequence[Sequence[str]], markdown: bool) -> str:
    """The first row is the header, and the first column holds names."""
    if markdown:
        rule = ["---", *["---:"] * (len(rows[0]) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], rule, *rows[1:]])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
    return "\n".join(f"  {line}".rstrip() for line in lines)


def llama_flags(settings: CacheSettings) -> str:
    share = f" --moe-cache-cpu-share {settings.cpu_share:g}" if settings.size_mib else ""
    return f"--moe-cache-mib {settings.size_mib}{share}"


def render_workload(workload: Workload) -> str:
    lines = [f"Traffic: {workload.decode_tokens:,} generated and {workload.prefill_tokens:,} prompt tokens."]
    if workload.looping_tokens:
        lines.append(f"Another {workload.looping_tokens:,} tokens were left out, because the output looped.")
    if workload.filling_tokens:
        lines.append(f"{workload.filling_tokens:,} tokens were not timed, because the cache was filling.")
    return "\n".join(lines)


def render_speeds(speeds: FittedSpeeds, markdown: bool) -> str:
    def gibs(speed: float | None) -> str:
        return "not measured" if speed is None else f"{speed:.2f} GiB/s"

    rows = [
        [f"This machine, in decode batches of {speeds.batch_tokens}", "Value"],
        ["Uploads", gibs(speeds.upload_gibs)],
        ["Experts on the CPU", gibs(speeds.cpu_gibs)],
        ["Fixed cost of a step", f"{speeds.step_ms:.1f} ms"],
        ["Experts on the device", f"{speeds.device_ms:.1f} ms"],
    ]
    if speeds.cpu_gibs is not None:
        rows += [["Having a CPU part", f"{speeds.cpu_part_ms:.1f} ms"], ["Overlap", f"{speeds.overlap:.0%}"]]
    rows.append(["A step's typical error", f"{speeds.fit_error:.1%}"])
    if speeds.stalled:
        rows.append(["Time lost to stalls", f"{speeds.stalled:.1%}"])
    return render_table(rows, markdown)


def render_prediction(prediction: Prediction, with_speed: bool) -> str:
    speed = f", {prediction.tokens_per_second:.1f} tokens/s" * with_speed
    hits = f", {prediction.hit_rate:.0%} hits" * bool(prediction.settings.size_mib)
    return f"{prediction.settings}{speed}{hits}"


def render_grid(
    table: Sequence[Prediction], marked: CacheSettings, markdown: bool, against: Prediction | None
) -> str:
    """Speeds, or with `against` the gains over that."""

    def column(settings: CacheSettings) -> str:
        return VALUE if settings.policy == VALUE else f"{settings.cpu_share:g}"

    columns = sorted({column(p.settings) for p in table if p.settings.size_mib}) or ["0"]
    rows: dict[int, list[str]] = {}
    for prediction in table:
        settings, speed = prediction.settings, prediction.tokens_per_second
        cell = f"{speed / against.tokens_per_second - 1:+z.0%}" if against else f"{speed:.1f}"
        if settings == marked:
            cell = f"**{cell}**" if markdown else f"*{cell}"
        row = rows.setdefault(settings.size_mib, [""] * len(columns))
        row[columns.index(column(settings)) if settings.size_mib else 0] = cell
    body = [[f"{size} MiB" if size else "no cache", *row] for size, row in sorted(rows.items())]
    return render_table([["CPU share", *columns], *body], markdown)
