// What tuning has found: the latest report's opening lines, its size-by-share map, and the history.

import { $, element, header, listItem, onChange, setText } from "../dom.js";
import { detailsOf, outcomeOf } from "../verdicts.js";
import { VALUE, number, percent, sameSettings, sentence, settingsText, signedPercent, when } from "../words.js";

const TRIGGERS = { request: "on request", schedule: "on schedule", drift: "after a drift" };
const SUMMARY = { action: "What to do", gain: "The gain", confidence: "How sure" };

export function showTuning({ tuned, cache, jobs }) {
  drawMap(tuned, cache && settingsText(cache));
  drawJobs(jobs);
}

export const showSummary = onChange((summary) => {
  const lines = Object.entries(summary ? SUMMARY : {});
  $("summary").replaceChildren(
    ...lines.flatMap(([name, label]) => [element("dt", "", label), element("dd", "", summary[name])]),
  );
  $("summary-warnings").replaceChildren(...(summary?.warnings ?? []).map(listItem));
});

// Once a trial has measured two speeds, the map gives gains, so that no setting has a second speed.
const showsGains = (job) => Boolean(job?.summary?.measured);

const drawMap = onChange((job, inForce) => {
  const advice = job?.report.advice ?? [];
  $("advice").replaceChildren(...advice.map((text) => listItem(`Needs a restart: ${text}`)));
  $("map").replaceChildren(...(job ? mapRows(job, inForce) : []));
  setText($("map-unit"), showsGains(job) ? `gain over ${settingsText(job.report.current.settings)}` : "tokens a second");
  setText($("map-note"), noteOn(job));
});

function noteOn(job) {
  if (!job) return "A tuning job fills this table, by replaying the logged traffic under each setting.";
  return (
    `From the job of ${when(job.created_at)}: ± ${percent(job.recommendation.uncertainty)}, prefill included. ` +
    "The framed cell is in force. ★ is recommended, and differs from it only for a clear gain or a size limit."
  );
}

function mapRows(job, inForce) {
  const [{ table, current }, { recommendation }] = [job.report, job];
  const figure = showsGains(job) ? (speed) => signedPercent(speed / current.tokens_per_second - 1) : number;
  const columnOf = ({ policy, cpu_share }) => (policy === VALUE ? VALUE : String(cpu_share));
  const cached = table.filter((each) => each.settings.size_mib);
  const columns = [...new Set(cached.map((each) => columnOf(each.settings)))].sort();
  const sizes = [...new Set(table.map((each) => each.settings.size_mib))].sort((a, b) => b - a);
  const speeds = table.map((each) => each.tokens_per_second);
  const [slowest, fastest] = [Math.min(...speeds), Math.max(...speeds)];

  function cell(prediction, colSpan = 1) {
    if (!prediction) return element("td", "");
    const { settings, tokens_per_second: speed, uncertainty, hit_rate } = prediction;
    const best = sameSettings(settings, recommendation);
    const made = element("td", best ? "best" : "", `${best ? "★ " : ""}${figure(speed)}`);
    made.classList.toggle("now", settingsText(settings) === inForce);
    made.style.setProperty("--strength", `${(60 * (speed - slowest)) / (fastest - slowest || 1)}%`);
    const title = `${sentence(settingsText(settings))}: ± ${percent(uncertainty)}, ${percent(hit_rate)} hits`;
    return Object.assign(made, { colSpan, title });
  }

  function row(size) {
    const here = table.filter((each) => each.settings.size_mib === size);
    if (!size) return element("tr", "", header("No cache", "row"), cell(here[0], columns.length || 1));
    const cells = columns.map((column) => cell(here.find((each) => columnOf(each.settings) === column)));
    return element("tr", "", header(`${size} MiB`, "row"), ...cells);
  }

  return [element("tr", "", ...["Share", ...columns].map((text) => header(text, "col"))), ...sizes.map(row)];
}

const drawJobs = onChange((jobs) => {
  const items = jobs.map((job) => {
    const outcome = element("strong", job.status === "failed" ? "failed" : "", outcomeOf(job));
    const started = element("span", "quiet", `${when(job.created_at)}, ${TRIGGERS[job.trigger]}`);
    return element("li", "", element("p", "heading", outcome, started), element("p", "", detailsOf(job, jobs)));
  });
  $("jobs").replaceChildren(...(items.length ? items : [element("li", "quiet", "None yet.")]));
});
