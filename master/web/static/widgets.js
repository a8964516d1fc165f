// Small parts that several views share.

import { h, svg } from "./dom.js";
import { amount, amountIn, words } from "./format.js";

const TONES = {
  good: "active connected running ready healthy rolled_forward",
  warn: "draining drained awaited disconnected staging killing limit guarantee waiting unanswered gap new_master " +
    "pending delayed starting stopping unknown paused rolling_back rolled_back aborted",
  bad: "unreachable failed error gone refused fits_no_agent no_agents agent_away unhealthy",
  busy: "rolling_forward",
};

export const route = (view, query = {}) => `#/${view}?${new URLSearchParams(query)}`;
export const tasksLink = (id, text) => h("a", { href: route("tasks", { search: `"${id}"` }) }, text);
export const jobLink = (name, text = name) => h("a", { href: route("job", { name }) }, text);
export const whyLink = (name, text = name) => h("a", { href: route("why", { name }), title: "Explain" }, text);
export const note = (...text) => h("div", { class: "note" }, text);
export const empty = (...text) => h("p", { class: "empty" }, text);

export function badge(kind, text = words(kind)) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].split(" ").includes(kind)) ?? "plain";
  return h("span", { class: `badge ${tone}` }, text);
}

export const card = (heading, tools, ...body) =>
  h("section", { class: "card" }, h("div", { class: "card-head" }, heading, h("div", { class: "tools" }, tools)), body);

export const select = (label, options, onchange) =>
  h("select", { "aria-label": label, onchange }, options.map(([value, text]) => h("option", { value }, text)));

export function searchBox(label, value, changed) {
  let timer;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(changed, 150);
  };
  return h("input", { type: "search", "aria-label": label, placeholder: label, maxlength: 255, value, oninput });
}

// Decoration: the figures beside it say the same.
export function bar(scale, { used = 0, offered = 0, guarantee, limit }) {
  const at = (value) => `${scale ? Math.min(100, (100 * value) / scale) : 0}%`;
  const span = (kind, value) => svg("rect", { class: kind, y: 4, height: 8, rx: 2, width: at(value) });
  const mark = (kind, value) =>
    value !== undefined && svg("line", { class: kind, x1: at(value), x2: at(value), y1: 0, y2: 16 });
  return svg(
    "svg",
    { class: "bar", "aria-hidden": "true" },
    span("track", scale),
    span("offered", used + offered),
    span("used", used),
    guarantee !== undefined && svg("rect", { class: "guarantee", y: 13.5, height: 2.5, width: at(guarantee) }),
    mark("limit", limit),
  );
}

// `holder` has the amounts `total`, `used` and `offered`.
export function usage(holder, name) {
  const [total, used, offered] = [holder.total, holder.used, holder.offered].map((each) => amountIn(each, name));
  if (!total) return "";
  const onOffer = offered ? `, ${amount(name, offered)} offered` : "";
  return [bar(total, { used, offered }), note(`${amount(name, used)} of ${amount(name, total)}${onOffer}`)];
}

// The first few that matter, in the order in which they were met. Disk comes last, as it seldom runs short.
export const mainResources = (names, most = 3) =>
  [...new Set(names)].sort((a, b) => (a === "disk") - (b === "disk")).slice(0, most);
