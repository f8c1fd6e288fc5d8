// Shows each status that the server gives.

import "./focus.js";
import { drawCharts } from "./panels/charts.js";
import "./panels/chat.js";
import { showControls } from "./panels/controls.js";
import { $, element, listItem, onChange, setText } from "./dom.js";
import { Figures } from "./figures.js";
import { showExperts } from "./panels/heat.js";
import { showKeys } from "./panels/keys.js";
import { keepTo, model as chosen, onLeave, turnTo } from "./model.js";
import { followAddress, showModels } from "./panels/models.js";
import { refresh, watch } from "./poll.js";
import { Memory, Prompts } from "./prompts.js";
import { showSettings } from "./panels/settings.js";
import { showSummary, showTuning } from "./panels/tuning.js";
import { caveatOn, effectOfContention, isCurrent, judgeShare, suggestChange } from "./verdicts.js";
import { number, percent, sentence } from "./words.js";

const STALL_SECONDS = 30;
const PARTS = { upload: "Uploading experts", cpu: "Experts on the CPU", rest: "The rest" };
const TONES = { ready: "good", sleeping: "", unloaded: "", failed: "failed", unreachable: "failed" };

let tracks = null; // of one load of one model
let shownModel = null;
let moved = {}; // how far the engine had come, and when it was first seen there

function show(status) {
  const { model, models, placement, load, restarts } = status;
  if (model && shownModel && model !== shownModel) turnTo(null); // another server has taken the address
  if (model && models) keepTo(model);
  if (models && !model) forgetModel(); // it is not among them
  showModels(status);
  showState(hasStalled(status) ? STALLED : status);
  showProgress(status.progress);
  const restarted = restarts ? `, restarts: ${restarts}` : "";
  setText($("load"), load ? `${load.running} running, ${load.waiting} waiting${restarted}` : "");
  $("main").hidden = Boolean(models && !model);
  $("main").classList.toggle("stale", !model);
  $("stale-note").hidden = Boolean(model) || !tracks;
  if (!model) return; // there was no answer

  showName((shownModel = model));
  showKeys(status.keys);
  if (placement) showFigures(status);
  else hideFigures();
}

// At once, or the last model's controls would act on the next while its status is on the way.
function forgetModel() {
  shownModel = null;
  showName(chosen ?? "");
  hideFigures();
}

function showName(name) {
  document.title = name ? `${name} · expertd` : "expertd";
  setText($("model"), name);
}

function hideFigures() {
  tracks = null;
  $("main").classList.add("unloaded");
  $("emulated").hidden = true;
}

function showFigures(status) {
  $("main").classList.remove("unloaded");
  $("emulated").hidden = !status.placement.emulated;
  tracks ??= { decode: new Figures(), prompts: new Prompts(), memory: new Memory() };
  for (const track of Object.values(tracks)) track.add(status);
  const recent = tracks.decode.recent;
  const suggestion = suggestChange(status, recent);
  showContention(status);
  showDisk(status, recent);
  showSplit(recent);
  for (const id of ["token-caveat", "charts-caveat"]) setText($(id), caveatOn(recent, status));
  showVerdict("share", judgeShare(status, recent));
  showVerdict("change", suggestion);
  showSummary(suggestion.summary);
  drawCharts(tracks);
  showExperts(status);
  showTuning(status);
  showSettings(status);
  showControls(status, suggestion);
  listReasons(status.placement.reasons);
}

function showContention({ cpu, cache, share_given }) {
  $("contention").hidden = !cpu.contended;
  setText($("contention-effect"), effectOfContention(cache, share_given));
  setText($("core-wait"), `In the last few seconds, the engine waited for a core for ${percent(cpu.core_wait)} of its time.`);
}

function showDisk({ disk, cache }, recent) {
  $("disk").hidden = !disk;
  if (!disk) return;
  setText($("disk-room"), `RAM has room for ${percent(disk.room / disk.experts)} of them. More RAM or a faster disk would help.`);
  const wait = isCurrent(recent, cache) && `${number(recent.disk)} ms for ${number(recent.diskMib)} MiB, which is ${percent(recent.disk / recent.total)}`;
  setText($("disk-wait"), wait ? `A token waits ${wait} of its time. That counts as “the rest” below.` : "");
}

const STALLED = {
  state: "no progress",
  reason:
    `Requests are open, and the engine has finished no step in the last ${STALL_SECONDS} seconds. ` +
    "A long prompt can take that long on a slow device. If the engine has hung, the server will restart it.",
};

// The front end can answer while its engine hangs.
function hasStalled({ state, load, totals, prefill }) {
  const busy = state === "ready" && load.running + load.waiting > 0;
  const tokens = busy ? totals.tokens + prefill.tokens : NaN;
  if (tokens !== moved.tokens) moved = { tokens, at: performance.now() };
  return performance.now() - moved.at > 1000 * STALL_SECONDS;
}

function showState({ state, reason }) {
  const tone = TONES[state] ?? "warn";
  setText($("state"), sentence(state));
  $("state").className = $("banner").className = tone;
  $("banner").classList.toggle("shown", Boolean(reason));
  setText($("trouble"), reason ?? "");
  $("give-key").hidden = state !== "key needed";
}

function showProgress(progress) {
  $("loading").hidden = !progress;
  setText($("loading-text"), progress?.text ?? "");
  $("loading-bar").value = progress?.fraction ?? 0;
}

const listReasons = onChange((reasons) => $("placement").replaceChildren(...reasons.map(listItem)));

const showSplit = onChange((recent) => {
  setText($("token-time"), recent ? `${number(recent.total)} ms` : "No tokens yet");
  setText($("token-period"), recent ? `a token, ${recent.period}` : "");
  const parts = Object.entries(PARTS).map(([part, name]) => {
    const ms = recent?.[part];
    return { part, name, ms, ratio: ms / ((recent?.upload || 0) + recent?.cpu + recent?.rest) };
  });
  const bars = parts
    .filter(({ ms }) => ms)
    .map(({ part, ratio }) => {
      const bar = element("span", part);
      bar.style.flex = 100 * ratio;
      return bar;
    });
  $("split-bar").replaceChildren(...bars);
  $("split").replaceChildren(
    ...parts.flatMap(({ part, name, ms, ratio }) => [
      element("dt", `key ${part}`, name),
      element("dd", "", `${number(ms)} ms`),
      element("dd", "quiet", percent(ratio)),
    ]),
  );
});

function showVerdict(name, { answer, reason, tone }) {
  setText($(`${name}-answer`), answer);
  $(`${name}-answer`).className = `answer ${tone}`;
  setText($(`${name}-reason`), reason);
}

onLeave(() => {
  forgetModel();
  show({ state: "connecting" });
});
$("give-key").addEventListener("click", () => refresh(true));
watch(show);
followAddress();
