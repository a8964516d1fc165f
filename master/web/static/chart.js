// Shares over the last hour.

import { get } from "./api.js";
import { h, patch, svg } from "./dom.js";
import { clock, percent } from "./format.js";
import { keepFresh } from "./live.js";
import { card, empty, select } from "./widgets.js";

const SPANS = [300, 900, 1800, 3600];
const TOPS = [0.004, 0.02, 0.04, 0.08, 0.2, 0.4, 0.6, 0.8, 1];
const SIZE = 1000;

export function shareChart({ until }) {
  const body = h("div", { class: "card-body chart" });
  const parent = select("Roles to chart", [["", "Top-level roles"]], () => refresh());

  async function load(signal) {
    const chart = await get("shares", { parent: parent.value }, signal);
    const parents = [...new Set([...chart.parents, parent.value])].filter(Boolean);
    const option = (value, text) => h("option", { value, "data-key": `role ${value}` }, text);
    const chosen = parent.value;
    patch(parent, option("", "Top-level roles"), parents.map((name) => option(name, `Within ${name}`)));
    parent.value = chosen;
    patch(body, chart.lines.length ? [plot(chart), legend(chart)] : empty("No role has held anything lately."));
  }

  const refresh = keepFresh(until, load);
  return card(h("h2", {}, "Shares over the last hour"), parent, body);
}

function plot({ times, lines }) {
  const end = times.at(-1);
  const span = SPANS.find((each) => each >= end - times[0]) ?? SPANS.at(-1);
  const peak = Math.max(...lines.flatMap((line) => line.shares));
  const top = TOPS.find((each) => each >= peak) ?? peak;
  const xs = times.map((time) => (SIZE * (1 - (end - time) / span)).toFixed(1));
  const quarters = [0, 0.25, 0.5, 0.75, 1];
  const level = (part) => {
    const y = `${100 - 100 * part}%`;
    const label = `${Number((100 * top * part).toFixed(1))}%`;
    return [svg("line", { class: "grid", x1: 0, x2: "100%", y1: y, y2: y }), svg("text", { x: -8, y, dy: 4 }, label)];
  };
  const moment = (part) => {
    const text = part === 1 ? "now" : clock(end - span * (1 - part)).slice(0, 5);
    return svg("text", { class: "time", x: `${100 * part}%`, y: "100%", dy: 18 }, text);
  };
  const line = ({ shares }, index) => svg("path", { class: `line series-${index}`, d: steps(xs, shares, top) });
  return svg(
    "svg",
    { class: "plot", role: "img", "aria-label": `Shares over ${span / 60} minutes. The list below has the figures.` },
    quarters.map(level),
    [0, 0.2, 0.4, 0.6, 0.8, 1].map(moment),
    svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, lines.map(line)),
  );
}

// A share holds until the next sample. Null is a gap.
function steps(xs, shares, top) {
  const step = (share, index) => {
    const held = index && shares[index - 1] !== null ? `H${xs[index]}` : "";
    if (share === null) return held;
    const y = (SIZE * (1 - share / top)).toFixed(1);
    return held ? `${held}V${y}` : `M${xs[index]} ${y}h0`;
  };
  return shares.map(step).join("");
}

function legend({ lines, more }) {
  const item = ({ role, shares }, index) => {
    const present = shares.at(-1) === null ? "" : percent(shares.at(-1));
    const peak = h("span", { class: "unseen" }, `, at most ${percent(Math.max(...shares))}`);
    return h("li", {}, h("span", { class: `key series-${index}` }), `${role} `, h("strong", {}, present), peak);
  };
  return h("ul", { class: "legend" }, lines.map(item), more > 0 && h("li", {}, `and ${more} more`));
}
