// The role tree.

import { get } from "./api.js";
import { h } from "./dom.js";
import { amount, amountIn, counted, percent, resourceTitle } from "./format.js";
import { listing } from "./listing.js";
import { roleEditor } from "./role_editor.js";
import { bar, mainResources, note, route, whyLink } from "./widgets.js";

const FIGURES = ["used", "preemptible", "held", "offered", "guarantee", "limit"];
const RARE_FIGURES = ["preemptible", "held"];
const DEEPEST_INDENT = 6;
const TIME_LIMITS = { title: "Time limit", kind: "figure", cell: timeLimitsOf };

export function roleTree({ until, principal }) {
  const editors = new Map();
  const saved = h("span", { class: "unseen", role: "status" });

  function edit(role) {
    const close = (wasSaved) => {
      editors.delete(role.name);
      tree.draw();
      const buttons = [...tree.element.querySelectorAll("button[data-role]")];
      buttons.find((button) => button.dataset.role === role.name)?.focus();
      saved.textContent = wasSaved ? `Saved ${role.name}.` : "";
      tree.refresh();
    };
    if (!editors.has(role.name)) editors.set(role.name, roleEditor(role, close));
    tree.draw();
    editors.get(role.name).querySelector("input").focus();
  }

  const editButton = (role) => {
    const labels = { "aria-label": `Edit ${role.name}`, "aria-expanded": String(editors.has(role.name)) };
    return h("button", { class: "quiet", "data-role": role.name, ...labels, onclick: () => edit(role) }, "Edit");
  };

  async function ask(query, signal) {
    const [roles, cluster] = await Promise.all([get("roles", query, signal), get("cluster", {}, signal)]);
    return { ...roles, total: cluster.total };
  }

  const columns = ({ rows, total }) => [
    { title: "Role", cell: (role) => nameOf(role, rows) },
    { title: "Weight", kind: "figure", cell: weightOf },
    { title: "Share", kind: "figure", cell: shareOf },
    ...resourcesOf(rows, total).map((name) => resourceColumn(name, rows, amountIn(total, name) ?? 0)),
    ...(rows.some((role) => timeLimitsOf(role).length) ? [TIME_LIMITS] : []),
    { title: "Waiting", kind: "figure", cell: waitingOf },
    ...(principal.may_edit ? [{ title: "Settings", kind: "action", cell: editButton }] : []),
  ];
  const keyOf = (role) => role.name;
  const after = (role) => editors.get(role.name);
  const tree = listing({ name: "roles", heading: h("h2", {}, "Roles"), keyOf, columns, after, ask, legend }, until);
  return [tree.element, saved];
}

function weightOf({ settings, weight, scaled_weight, usage }) {
  const scaled = Number(scaled_weight.toPrecision(3));
  const isScaled = scaled !== Number(weight.toPrecision(3));
  return [settings.weight, isScaled && ` → ${scaled}`, note(`past use ${percent(usage)}`)];
}

function timeLimitsOf({ settings: { default_time_limit: usual, max_time_limit: most } }) {
  return [usual && note(`default\u00a0${usual}`), most && note(`at\u00a0most\u00a0${most}`)].filter(Boolean);
}

const shareOf = (role) => [h("strong", {}, percent(role.share)), note(`entitled to ${percent(role.entitlement)}`)];

const waitingOf = ({ name, waiting_tasks }) =>
  waiting_tasks ? h("a", { class: "badge warn", href: route("why", { name }) }, counted(waiting_tasks, "task")) : "";

// A role is indented only under a parent that is on the page.
function nameOf(role, rows) {
  const above = rows.filter(({ name }) => role.name.startsWith(`${name}/`));
  const link = whyLink(role.name, above.length ? role.name.slice(above.at(-1).name.length + 1) : role.name);
  link.setAttribute("aria-label", role.name);
  const indents = above.slice(0, DEEPEST_INDENT).map(() => h("span", { class: "indent" }));
  return h("div", { class: "role-name" }, indents, link);
}

function resourcesOf(rows, total) {
  const kinds = ["used", "held", "guarantee", "limit", "member_limit"];
  const met = rows.flatMap((role) => kinds.flatMap((kind) => Object.keys(role[kind])));
  const usual = Object.keys(total).filter((name) => met.includes(name) || name === "cpus" || name === "mem");
  return mainResources([...usual, ...met], 4);
}

// Bars span the whole cluster, unless all on the page would then be too short to read.
function resourceColumn(name, rows, total) {
  const figuresOf = (role) => Object.fromEntries(FIGURES.map((each) => [each, amountIn(role[each], name)]));
  const reach = ({ used = 0, held = 0, offered = 0, guarantee = 0, limit = 0 }) =>
    Math.max(used + held + offered, guarantee, limit);
  const longest = Math.max(0, ...rows.map((role) => reach(figuresOf(role))));
  const scale = longest && (!total || longest < total / 8) ? 2 * longest : total;
  const cell = (role) => {
    const figures = figuresOf(role);
    const others = FIGURES.slice(1).filter((each) => figures[each] !== undefined);
    const text = others.map((each) => ` · ${each}\u00a0${amount(name, figures[each])}`);
    const member = amountIn(role.member_limit, name);
    if (member !== undefined) text.push(` · ${amount(name, member)}\u00a0per\u00a0member`);
    return [bar(scale, figures), note(h("strong", {}, amount(name, figures.used)), text.join(""))];
  };
  return { title: resourceTitle(name), hint: `0 to ${amount(name, scale)}`, kind: "gauge", cell };
}

function legend({ rows }) {
  const isShown = (kind) => !RARE_FIGURES.includes(kind) || rows.some((role) => Object.keys(role[kind]).length);
  const item = (kind) => h("li", {}, h("span", { class: `key ${kind}` }), kind);
  return h("ul", { class: "legend" }, FIGURES.filter(isShown).map(item));
}
