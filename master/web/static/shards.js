// The shards, above the agents that they divide.

import { h } from "./dom.js";
import { number, percent } from "./format.js";
import { listing } from "./listing.js";
import { badge, note, route } from "./widgets.js";

export const shardLink = (shard, text = shard) =>
  h("a", { href: route("agents", { shard }), title: "Its agents" }, text);

function members({ roles, more_roles, frameworks, more_frameworks }) {
  const line = (kind, names, more) =>
    names.length > 0 &&
    h("div", {}, `${kind}${names.length > 1 ? "s" : ""} ${names.join(", ")}${more ? ` and ${number(more)} more` : ""}`);
  const lines = [line("role", roles, more_roles), line("framework", frameworks, more_frameworks)];
  return lines.some(Boolean) ? lines : "–";
}

function size({ name, agents, shortfall, min_agents: least, max_agents: most }) {
  const bounds = [least > 0 && `at least ${number(least)}`, most !== null && `at most ${number(most)}`];
  return [
    shardLink(name, number(agents)),
    shortfall > 0 && [" ", badge("shortfall", `${number(shortfall)} short`)],
    note(bounds.filter(Boolean).join(", ")),
  ];
}

const takes = ({ utilization: [low, high], prefer_warm }) => [
  `${percent(low)} to ${percent(high)} of CPUs in use`,
  prefer_warm && note("warm agents first"),
];

const columns = () => [
  { title: "Shard", cell: (shard) => shardLink(shard.name) },
  { title: "Mode", cell: (shard) => badge(shard.mode) },
  { title: "Agents", cell: size },
  { title: "Serves", cell: members },
  { title: "Takes agents with", cell: takes },
  { title: "Version", kind: "figure", cell: (shard) => number(shard.version) },
];

export function shards({ until }, search) {
  const options = { name: "shards", heading: h("h2", {}, "Shards"), keyOf: (shard) => shard.name, isOptional: true };
  return listing({ ...options, columns, search }, until).element;
}
