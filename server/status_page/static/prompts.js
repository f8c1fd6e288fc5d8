// Where a prompt's time goes, and what holds the VRAM. Both have a point for each second in which they moved.

import { KEPT_POINTS, RECENT_POINTS, combine, gibs, sinceChange } from "./figures.js";
import { settingsText } from "./words.js";

const MIB = 2 ** 20;

export class Prompts {
  points = []; // the oldest first
  #last = null; // the last status in which a prompt had moved on
  #settings = null; // in force
  #sinceChange = null;

  add({ prefill, changes, at_change, cache }) {
    const [before, settings] = [this.#last, cache && settingsText(cache)];
    [this.#settings, this.#sinceChange] = [settings, combine(prefill, at_change.prefill, -1)];
    if (before && prefill.tokens === before.prefill.tokens) return; // a move counts with the prompt that follows it
    this.#last = { prefill, changes };
    if (!before || prefill.tokens < before.prefill.tokens) {
      this.points = [];
      return;
    }
    const counts = combine(prefill, sinceChange(before, at_change).prefill, -1);
    if (counts.tokens) this.points = [...this.points.slice(1 - KEPT_POINTS), { ...derive(counts), counts, settings }];
  }

  // Null until a prompt has run under the settings in force.
  get recent() {
    const alike = this.points.filter((point) => point.settings === this.#settings);
    const recent = alike.slice(-RECENT_POINTS).map((point) => point.counts);
    const counts = recent.length ? recent.reduce((a, b) => combine(a, b, 1)) : this.#sinceChange;
    return counts.tokens ? derive(counts) : null;
  }
}

// Times are milliseconds a token.
function derive(counts) {
  const perToken = (ns) => Math.max(0, ns) / 1e6 / counts.tokens;
  const moving = perToken(counts.move_ns); // it starts again with the engine
  return {
    total: perToken(counts.ns) + moving,
    upload: perToken(counts.wait_ns),
    cpu: perToken(counts.cpu_ns),
    moving,
    rest: perToken(counts.ns - counts.wait_ns - counts.cpu_ns),
    uploadGibs: gibs(counts.timed_bytes, counts.timed_ns),
    cpuGibs: gibs(counts.cpu_bytes, counts.cpu_ns),
  };
}

export class Memory {
  points = []; // in MiB
  #seen = "";

  add({ vram, totals, prefill }) {
    const seen = JSON.stringify([vram, totals.tokens, prefill.tokens]);
    if (seen === this.#seen) return;
    this.#seen = seen;
    const point = Object.fromEntries(Object.entries(vram).map(([use, bytes]) => [use, bytes / MIB]));
    this.points = [...this.points.slice(1 - KEPT_POINTS), point];
  }

  get recent() {
    return this.points.at(-1);
  }
}
