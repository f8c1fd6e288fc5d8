// Figures and settings, as text. A figure that was not measured is a dash.

export const VALUE = "value";

export function number(value) {
  if (!Number.isFinite(value)) return "–";
  return value.toFixed(value >= 100 || value === 0 ? 0 : value >= 1 ? 1 : 2);
}

export const percent = (ratio) => (Number.isFinite(ratio) ? `${Math.round(100 * ratio)}%` : "–");

export const signedPercent = (ratio) => `${ratio >= 0.005 ? "+" : ""}${percent(ratio)}`;

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export const when = (seconds) =>
  new Date(1000 * seconds).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

// Settings that choose alike read alike, so this also serves to compare them.
export function settingsText({ size_mib, cpu_share, policy }) {
  if (!size_mib) return "no cache";
  return `${size_mib} MiB ${policy === VALUE ? "under the value policy" : `at share ${cpu_share}`}`;
}

export const sameSettings = (a, b) => settingsText(a) === settingsText(b);
