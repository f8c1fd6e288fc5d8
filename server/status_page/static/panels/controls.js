// The buttons that start and cancel tuning jobs.

import { Action, admin } from "../actions.js";
import { $, readSize, setText } from "../dom.js";
import { detailsOf, outcomeOf, stillHolds } from "../verdicts.js";
import { sentence } from "../words.js";

const STEP_NAMES = { tune: "Tune now", apply: "Apply" };

const nextStep = new Action($("next-step-result"), $("next-step"), $("cancel-job"));
const tuning = new Action($("tuning-result"), ...$("tuning").querySelectorAll("button"));
let suggestion = {};

export function showControls({ cache, jobs }, suggested) {
  suggestion = suggested;
  const running = suggestion.step === "cancel";
  $("next-step").hidden = !STEP_NAMES[suggestion.step];
  setText($("next-step"), STEP_NAMES[suggestion.step] ?? "");
  $("cancel-job").hidden = $("job-progress").hidden = !running;
  $("job-progress").value = suggestion.job?.progress ?? 0;
  $("controls").disabled = !cache;
  $("no-cache-note").hidden = Boolean(cache);
  $("max-size").placeholder = cache?.largest_size_mib ?? "";
  const queued = jobs.some((job) => !job.finished_at && job.trigger === "request"); // autotune's give way
  tuning.available = !queued;
  $("job-note").hidden = !queued;
}

// Every request that may apply a size carries the limit.
const limit = () => ({ max_size_mib: $("max-size").value.trim() ? readSize($("max-size")) : null });

const tune = (apply) => admin("POST", "tune", { apply, ...limit() });

// What became of a job, until a newer one starts or the settings move on.
const following = (id) => (status) => {
  const job = status.jobs?.[0];
  if (job?.id !== id) return "";
  if (!job.finished_at) return `${sentence(job.stage)}…`;
  const outdated = status.tuned?.id === id && !stillHolds(status.tuned, status.settled);
  return !outdated && `${outcomeOf(job)}. ${detailsOf(job, status.jobs)}`;
};

$("tuning").addEventListener("input", () => {
  tuning.clear();
  nextStep.clear();
});

$("tuning").addEventListener("submit", (event) => {
  event.preventDefault();
  tuning.run(async () => following((await tune(event.submitter.value === "apply")).id));
});

// The offer is read at the click: another job may end while the key is typed.
$("next-step").addEventListener("click", () => {
  const { step, job } = suggestion;
  nextStep.run(() => (step === "apply" ? admin("POST", `tune/${job.id}/apply`, limit()) : tune(false)));
});

$("cancel-job").addEventListener("click", () => nextStep.run(() => admin("DELETE", `tune/${suggestion.job.id}`)));
