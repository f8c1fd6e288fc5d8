// The heat map: a row for each layer and a cell for each expert. A large model has too many for the DOM.

import { $, setText } from "../dom.js";
import { number, settingsText } from "../words.js";

const GUTTER = 24; // pixels left of the cells, for the layers' numbers
const HEIGHT = 264; // that the rows share, within the limits below
const [LEAST_ROW, MOST_ROW] = [4, 40];
const FULL_COLOUR = 3; // times the layer's average use
const ARROWS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

const canvas = $("heat");
let layers = [];
let chosen = null; // [row, expert]

export function showExperts({ experts, cache }) {
  layers = cache?.size_mib ? experts : []; // a cache that was turned off leaves its last snapshot behind
  canvas.hidden = !layers.length;
  const count = layers.reduce((sum, layer) => sum + layer.use.length, 0);
  const held =
    cache && `In force: ${settingsText(cache)}, with ${cache.slots_filled} of ${cache.slots} slots filled`;
  setText(
    $("heat-summary"),
    cache?.size_mib ? `${held}${count ? `, for ${count} experts` : ""}.` : "There is no cache.",
  );
  draw();
}

function grid() {
  const columns = Math.max(...layers.map((layer) => layer.use.length));
  const height = Math.min(MOST_ROW, Math.max(LEAST_ROW, Math.floor(HEIGHT / layers.length)));
  return { width: (canvas.clientWidth - GUTTER) / columns, height };
}

function draw() {
  setText($("heat-cell"), describeChosen());
  if (!layers.length) return;
  const { width, height } = grid();
  const style = getComputedStyle(canvas);
  const [hit, miss, empty, quiet, text] = ["hit", "upload", "empty", "quiet", "text"].map((name) =>
    style.getPropertyValue(`--${name}`),
  );
  canvas.style.height = `${height * layers.length}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, {
    font: "10px system-ui",
    textAlign: "right",
    textBaseline: "top",
    strokeStyle: text,
    lineWidth: 2,
  });

  const box = (row, expert) => {
    const [left, right] = [expert, expert + 1].map((column) => GUTTER + column * width);
    const [from, to] = width > 2 ? [Math.round(left), Math.round(right)] : [left, right];
    return [from, row * height, to - from - (width > 5), height - (height > 5)];
  };
  const fill = (fillStyle, globalAlpha, place) =>
    Object.assign(pen, { fillStyle, globalAlpha }).fillRect(...place);
  layers.forEach(({ layer, use, cached }, row) => {
    const full = (FULL_COLOUR * use.reduce((a, b) => a + b)) / use.length || 1;
    const held = new Set(cached);
    use.forEach((value, expert) => {
      const [place, strength] = [box(row, expert), Math.min(1, value / full)];
      fill(empty, 1, place);
      if (held.has(expert)) fill(hit, 0.25 + 0.75 * strength, place);
      else fill(miss, strength, place);
    });
    if (row % Math.ceil(24 / height) === 0) {
      Object.assign(pen, { fillStyle: quiet, globalAlpha: 1 });
      pen.fillText(layer, GUTTER - 6, row * height + Math.max(0, (height - 10) / 2));
    }
  });
  pen.globalAlpha = 1;
  if (chosen) pen.strokeRect(...box(...chosen));
}

function describeChosen() {
  if (!layers.length) return "";
  if (!chosen || !layers[chosen[0]]) return "Point at an expert, or use the arrow keys.";
  const [{ layer, use, cached }, expert] = [layers[chosen[0]], chosen[1]];
  const place = cached.includes(expert) ? "in the cache" : "in RAM";
  return (
    `Layer ${layer}, expert ${expert}: ${place}, used by about ${number(use[expert] / 10)}% of recent tokens. ` +
    `The layer has ${cached.length} of ${use.length} cached.`
  );
}

function choose(row, expert) {
  const within = (value, list) => Math.max(0, Math.min(list.length - 1, Math.floor(value)));
  row = within(row, layers);
  chosen = [row, within(expert, layers[row].use)];
  draw();
}

function point({ offsetX, offsetY }) {
  const { width, height } = grid();
  choose(offsetY / height, (offsetX - GUTTER) / width);
}

function forget() {
  chosen = null;
  draw();
}

canvas.addEventListener("pointermove", point);
canvas.addEventListener("pointerdown", point);
canvas.addEventListener("mouseleave", forget);
canvas.addEventListener("blur", forget);
canvas.addEventListener("keydown", (event) => {
  const move = ARROWS[event.key];
  if (!move) return;
  event.preventDefault();
  choose(...(chosen ? [chosen[0] + move[0], chosen[1] + move[1]] : [0, 0]));
  setText($("heat-spoken"), describeChosen());
});
addEventListener("resize", draw);
