// The page's opinions: whose figures these are, whether the CPU share helps, and what to change.
// No DOM in here.

import { VALUE, number, percent, sameSettings, sentence, settingsText, when } from "./words.js";

const CLEAR_GAIN = 0.05; // of a token's time: less is within the noise of a live figure

const verdict = (answer, reason, more = {}) => ({ answer, reason, tone: "", ...more });

const OUTCOMES = { unchanged: "Not applied", kept: "Applied", rolled_back: "Rolled back" };

// Whether there are figures, and they are those of the settings in force.
export const isCurrent = (recent, cache) => Boolean(recent) && (!cache || recent.settings === settingsText(cache));

// Says so wherever the figures are not those of ordinary traffic under the settings in force.
export function caveatOn(recent, { cache }) {
  if (!recent || !cache) return "";
  const { source, settings } = recent;
  const stale = isCurrent(recent, cache) ? "" : ` In force now: ${settingsText(cache)}.`;
  const at = settings ? `, at ${settings}` : "";
  if (source === "traffic") return stale && `These figures are from before a change${at}.${stale}`;
  if (source !== "job") return `These figures are from a tuning job’s ${source} of ${settings}.${stale}`;
  return `These figures include a tuning job, which may probe other settings.${stale}`;
}

// What the server does while other programs use the CPU.
export function effectOfContention(cache, shareGiven) {
  if (!cache) return "Replies may be slower until they finish.";
  return `${effectOnMisses(cache, shareGiven)} Tuning applies nothing that it measures now.`;
}

function effectOnMisses({ size_mib, policy, cpu_share }, shareGiven) {
  if (!size_mib) return "With no cache, the CPU computes every expert in RAM, so replies are slower.";
  if (policy === VALUE || !shareGiven) return "The server uploads more of the misses for as long as the CPU is slow.";
  if (!cpu_share) return "At share 0 every miss is uploaded, so few steps need much of the CPU.";
  return `The CPU share is fixed at ${cpu_share}, so it does not adapt. To let it, choose the value policy under Controls.`;
}

export function judgeShare({ cache, tuned, jobs }, recent) {
  if (!cache) return verdict("Not in use", "No experts wait in RAM behind a GPU, so nothing is ever missed.");
  if (!cache.size_mib) return verdict("Not in use", "With no cache, the CPU computes every expert in RAM.");
  if (cache.on_trial) return verdict("Wait for the job", "A tuning job is trying other settings.");
  const fromPastJob = recent?.source !== "traffic" && jobs.every((job) => job.finished_at);
  if (!isCurrent(recent, cache) || fromPastJob) {
    return verdict("Not measured yet", "Send a prompt to measure these settings.");
  }
  if (Number.isNaN(recent.hitRate)) return verdict("Not in use", "The cache served none of these steps.");
  if (recent.filling)
    return verdict("Not yet", "The cache is filling, and until it is full every miss is uploaded.");
  if (recent.hitRate === 1) return verdict("Not needed", "Every expert was found in the cache.");
  if (cache.policy !== VALUE && !cache.cpu_share) {
    return verdict("It is off", `Every miss is uploaded, which takes ${number(recent.upload)} ms a token.`);
  }
  const work = `The CPU computes ${percent(recent.cpuShare)} of the misses, in ${number(recent.shareTime)} ms a token.`;
  const table = tuned?.summary?.contended ? [] : tuned?.report.table;
  const predicted = (settings) => table?.find((row) => sameSettings(row.settings, settings));
  const [shared, unshared] = [predicted(cache), predicted({ size_mib: cache.size_mib, cpu_share: 0 })];
  if (shared && unshared) {
    const gain = shared.tokens_per_second / unshared.tokens_per_second - 1;
    const than = `${percent(Math.abs(gain))} ${gain < 0 ? "less" : "more"} speed than at share 0`;
    return byGain(gain, Math.abs(gain) > shared.uncertainty, `${work} The last tuning job predicts ${than}.`);
  }
  if (Number.isNaN(recent.shareIfUploaded))
    return verdict("Cannot tell", `${work} No upload has been timed.`);
  // Only a replay knows how many later hits those uploads would have bought.
  const instead = `Uploading them would take about ${number(recent.shareIfUploaded)} ms, and would save some later misses.`;
  const saved = (recent.shareIfUploaded - recent.shareTime) / recent.total;
  return byGain(saved, false, `${work} ${instead}`);
}

function byGain(gain, sure, reason) {
  if (Math.abs(gain) < CLEAR_GAIN) return verdict("Little either way", reason);
  const [yes, no] = sure ? ["Yes", "No"] : ["Probably", "Probably not"];
  return gain > 0 ? verdict(yes, reason, { tone: "good" }) : verdict(no, reason, { tone: "warn" });
}

// `step` is the button to offer: "tune", "apply" or "cancel". `summary` is the opening of a job's report.
export function suggestChange({ cache, jobs, tuned }, recent) {
  if (!cache) return verdict("Nothing", "There is no cache to tune. The placement below says why.");
  const job = jobs.findLast((each) => !each.finished_at);
  if (job) {
    const title = job.source_job ? `Trying ${settingsText(job.recommendation)}…` : "Tuning…";
    return verdict(title, `${sentence(job.stage)}.`, { step: "cancel", job });
  }
  const [last] = jobs;
  if (last?.status === "failed") {
    const title = last.source_job ? "Apply failed" : "Tuning failed";
    return verdict(title, `The job of ${when(last.created_at)}: ${last.error}`, { tone: "warn", step: "tune" });
  }
  const found = tuned
    ? fromJob(tuned, cache)
    : verdict("Tune first", `${hint(cache, recent)} A job finds the fastest settings.`);
  const cancelled = last?.status === "cancelled" ? `The last job did not finish. ${last.error} ` : "";
  return { step: "tune", ...found, reason: (cancelled + found.reason).trim() };
}

function fromJob(job, cache) {
  const { recommendation: best, change, report, summary } = job;
  if (summary?.contended) return verdict("Tune again", "", { tone: "warn", summary });
  if (!stillHolds(job, cache)) {
    return verdict("Tune again", `The settings have changed since a job chose ${settingsText(best)}.`);
  }
  if (change?.outcome === "kept") return verdict(`Applied: ${settingsText(best)}`, "", { tone: "good", summary });
  if (change?.outcome === "rolled_back") {
    return verdict(`Rolled back to ${settingsText(cache)}`, "", { tone: "warn", summary });
  }
  if (!sameSettings(best, cache)) return verdict(`Use ${settingsText(best)}`, "", { step: "apply", job, summary });
  if (!report.advice.length) return verdict("Nothing", "", { tone: "good", summary });
  return verdict("Only by a restart", "The advice for a restart is under the table below.", { summary });
}

// Whether the settings are still those that the job left in force.
export function stillHolds({ change, report }, settings) {
  if (change) return sameSettings(change.outcome === "kept" ? change.new : change.old, settings);
  return sameSettings(report.current.settings, settings);
}

export function outcomeOf({ status, change }) {
  if (change) return OUTCOMES[change.outcome];
  return status === "succeeded" ? "Recommended" : sentence(status);
}

// Once a later job has measured this one's recommendation, the predicted speeds would only compete.
export function detailsOf({ id, error, summary, stage, finished_at }, jobs) {
  if (error) return error;
  if (!finished_at || !summary) return `${sentence(stage)}.`;
  const tried = jobs.some((job) => job.source_job === id && job.summary?.measured);
  return tried ? summary.action : `${summary.action} The gain: ${summary.gain}`;
}

function hint(cache, recent) {
  const now = `In force: ${settingsText(cache)}, with room for ${cache.largest_size_mib} MiB.`;
  if (!isCurrent(recent, cache) || recent.source !== "traffic") return now;
  return `${now} Misses take ${percent(1 - recent.rest / recent.total)} of a token’s time.`;
}
