// Turns the server's running totals into figures: for each busy second, and for the last few together.

import { settingsText } from "./words.js";

const GIB = 2 ** 30;
export const KEPT_POINTS = 120;
export const RECENT_POINTS = 10;
const FAIR_SAMPLE_BYTES = 32 * 2 ** 20; // of timed uploads: in fewer, one slow copy decides the speed

export class Figures {
  points = []; // the oldest first
  #last = null; // what the last status said
  #startUpGibs = NaN;

  add({ totals, changes, at_change, cache, placement, jobs, jobs_ended }) {
    const job = jobs.findLast((each) => !each.finished_at);
    const [before, settings] = [this.#last, cache && settingsText(cache)];
    this.#last = { totals, changes, at_change, settings, job, jobs_ended, newestId: jobs[0]?.id };
    this.#startUpGibs = placement.upload_gibs ?? NaN;
    if (!before || totals.tokens === before.totals.tokens) return;
    if (totals.tokens < before.totals.tokens) {
      this.points = []; // another server has taken the address
      return;
    }
    const counts = combine(totals, sinceChange(before, at_change).totals, -1);
    if (!counts.tokens) return;
    const tuning = job || before.job || jobs[0]?.id !== before.newestId; // a whole job can pass between polls
    const source = tuning ? (cache?.on_trial && job?.trying) || "job" : "traffic";
    const point = { ...this.#derive(counts), counts, settings, source };
    this.points = [...this.points.slice(1 - KEPT_POINTS), point];
  }

  // Null before the first token. Its points share their `settings` and their `source`, which is "traffic",
  // "probe", "trial", or "job" for the rest of a job's time. Outside a job, the settings in force come first.
  get recent() {
    if (!this.#last?.totals.tokens) return null;
    const { settings: inForce, job } = this.#last;
    if (!this.points.length) return this.#fromTotals();
    const usual = this.points.findLast((point) => point.settings === inForce && point.source === "traffic");
    const { settings, source } = (!job && usual) || this.points.at(-1);
    const alike = this.points.filter((point) => point.settings === settings && point.source === source);
    const counts = alike
      .slice(-RECENT_POINTS)
      .map((point) => point.counts)
      .reduce((a, b) => combine(a, b, 1));
    return { ...this.#derive(counts), period: `over the last ${counts.tokens}`, settings, source };
  }

  // For a page that has seen no traffic. Figures from before the last change have no known `settings`.
  #fromTotals() {
    const { totals, at_change, settings, job, jobs_ended } = this.#last;
    const source = (endedBefore) => (job || jobs_ended > endedBefore ? "job" : "traffic");
    const counts = combine(totals, at_change.totals, -1);
    if (!counts.tokens) return { ...this.#derive(totals), period: "since the server started", source: source(0) };
    const period = at_change.changes ? "since the settings changed" : "since the server started";
    return { ...this.#derive(counts), period, settings, source: source(at_change.jobs_ended) };
  }

  // Only a sample of the uploads is timed. Where it is thin, an older speed is the better guess.
  #uploadGibs(counts) {
    const speedOf = (sample) => gibs(sample.timed_bytes, sample.timed_ns);
    const fair = [counts, this.#last.totals].find((sample) => sample.timed_bytes >= FAIR_SAMPLE_BYTES);
    return fair ? speedOf(fair) : this.#startUpGibs || speedOf(this.#last.totals);
  }

  // Times are milliseconds a token. What was not measured is NaN.
  #derive(counts) {
    const perToken = (ns) => ns / 1e6 / counts.tokens;
    const uploadGibs = this.#uploadGibs(counts);
    const uploadNs = (bytes) => bytes && (1e9 * bytes) / GIB / uploadGibs;
    const cpuNs = counts.share_ns + counts.uncached_ns;
    const misses = counts.upload_misses + counts.cpu_misses;
    const needed = counts.hits + misses;
    const total = perToken(counts.ns);
    const upload = perToken(uploadNs(counts.upload_bytes));
    const cpu = perToken(counts.cpu_ns);
    const inDecode = counts.cpu_ns / (cpuNs || 1); // the share also works on short prompts
    return {
      speed: 1000 / total,
      total,
      upload,
      cpu,
      rest: Math.max(0, total - (upload || 0) - cpu), // uploads and the CPU can overlap
      disk: perToken(counts.disk_ns),
      diskMib: counts.disk_bytes / 2 ** 20 / counts.tokens,
      hitRate: counts.hits / needed,
      uploadRate: counts.upload_misses / needed,
      cpuRate: counts.cpu_misses / needed,
      cpuShare: counts.cpu_misses / misses,
      shareTime: perToken(inDecode * counts.share_ns),
      shareIfUploaded: perToken(inDecode * uploadNs(counts.share_bytes)),
      filling: counts.filling_lookups > counts.lookups / 2,
      uploadGibs,
      cpuGibs: gibs(counts.share_bytes + counts.uncached_bytes, cpuNs),
    };
  }
}

// The counts to start from: the last poll's, unless the settings have changed since, whoever changed them.
export const sinceChange = (before, at_change) => (before.changes === at_change.changes ? before : at_change);

export const gibs = (bytes, ns) => (bytes ? bytes / GIB / (ns / 1e9) : NaN);

export function combine(a, b, sign) {
  return Object.fromEntries(Object.keys(a).map((name) => [name, a[name] + sign * b[name]]));
}
