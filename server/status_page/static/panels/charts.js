// The live charts, in SVG. Idle time is left out, so a chart never empties between two requests.

import { $, element, setText } from "../dom.js";
import { number, percent } from "../words.js";

const LEAST_POINTS = 20; // across a chart

// A series is a point's field, its colour class and its name. A chart's `track` is decode unless it says so.
const CHARTS = [
  {
    title: "Tokens a second",
    headline: (figures) => number(figures.speed),
    series: [["speed", "hit", "While decoding"]],
  },
  {
    title: "Hit rate",
    headline: (figures) => percent(figures.hitRate),
    series: [
      ["hitRate", "hit", "Hits"],
      ["uploadRate", "upload", "Uploaded"],
      ["cpuRate", "cpu", "On the CPU"],
    ],
    stacked: true,
    ratio: true,
  },
  {
    title: "A token’s time, ms",
    headline: (figures) => number(figures.total),
    series: [
      ["upload", "upload", "Upload"],
      ["cpu", "cpu", "CPU"],
      ["rest", "rest", "The rest"],
    ],
    stacked: true,
  },
  {
    title: "Read speed, GiB/s",
    headline: (figures) => `${number(figures.uploadGibs)} · ${number(figures.cpuGibs)}`,
    series: [
      ["uploadGibs", "upload", "Upload"],
      ["cpuGibs", "cpu", "CPU"],
    ],
  },
  {
    title: "VRAM, MiB",
    track: "memory",
    headline: ({ weights, kv, buffers, cache }) => number(weights + kv + buffers + cache),
    series: [
      ["weights", "rest", "Weights"],
      ["kv", "cpu", "KV cache"],
      ["buffers", "upload", "Buffers"],
      ["cache", "hit", "Expert cache"],
    ],
    stacked: true,
    wide: true,
  },
  {
    title: "A prompt token’s time, ms",
    track: "prompts",
    headline: (figures) => number(figures.total),
    series: [
      ["upload", "upload", "Awaiting uploads"],
      ["cpu", "cpu", "CPU"],
      ["moving", "hit", "Moving memory"],
      ["rest", "rest", "The rest"],
    ],
    stacked: true,
  },
  {
    title: "In prompts, GiB/s",
    track: "prompts",
    headline: (figures) => `${number(figures.uploadGibs)} · ${number(figures.cpuGibs)}`,
    series: [
      ["uploadGibs", "upload", "Upload"],
      ["cpuGibs", "cpu", "CPU"],
    ],
  },
].map(mount);

export function drawCharts(tracks) {
  for (const chart of CHARTS) {
    const { points, recent } = tracks[chart.track ?? "decode"];
    setText(chart.figure, recent ? chart.headline(recent) : "–");
    draw(chart, points);
  }
}

function mount(chart) {
  const figure = element("output", "");
  figure.setAttribute("aria-label", chart.title);
  figure.setAttribute("aria-live", "off");
  const scale = element("small", "");
  const svg = shape("svg", { preserveAspectRatio: "none", "aria-hidden": true });
  const caption = element("figcaption", "heading", element("h2", "", chart.title), figure);
  const legend = chart.series.map(([, colour, name]) => element("span", `key ${colour}`, name));
  const parts = [caption, scale, svg, element("p", "legend", ...legend)];
  $("charts").append(element("figure", chart.wide ? "double" : "", ...parts));
  return { ...chart, figure, scale, svg };
}

function draw({ series, stacked, ratio, scale, svg }, points) {
  let floor = points.map(() => 0);
  const layers = series.map(([field, colour]) => {
    const values = points.map((point, x) => (stacked ? floor[x] + (point[field] || 0) : point[field]));
    if (stacked) floor = values;
    return { colour, values };
  });
  const top = ratio
    ? 1
    : roundUp(Math.max(0, ...layers.flatMap(({ values }) => values.filter(Number.isFinite))));
  const paths = layers.map(({ colour, values }) => {
    const heights = values.map((value) => 1 - value / top);
    return shape("path", {
      class: `${stacked ? "area" : "line"} ${colour}`,
      d: (stacked ? area : line)(heights),
    });
  });
  const changes = points.map((point, x) =>
    x && point.settings !== points[x - 1].settings ? `M${x},0V1` : "",
  );
  setText(scale, ratio ? "100%" : points.length ? String(top) : "–");
  svg.setAttribute("viewBox", `0 0 ${Math.max(points.length, LEAST_POINTS)} 1`);
  svg.replaceChildren(...paths.reverse(), shape("path", { class: "change", d: changes.join("") }));
}

const area = (heights) => `M0,1${heights.map((y, x) => `V${y}H${x + 1}`).join("")}V1Z`;

// What was not measured leaves a gap.
function line(heights) {
  const step = (y, x) => `${Number.isFinite(heights[x - 1]) ? `V${y}` : `M${x},${y}`}H${x + 1}`;
  return heights.map((y, x) => (Number.isFinite(y) ? step(y, x) : "")).join("");
}

function roundUp(value) {
  if (!value) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return Number(([1.5, 2, 3, 5, 7.5, 10].find((step) => step * power >= value) * power).toPrecision(2));
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}
