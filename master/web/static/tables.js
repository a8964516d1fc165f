// The pages of agents, frameworks and tasks.

import { h } from "./dom.js";
import { amounts, counted, duration, number, percent, resourceTitle } from "./format.js";
import { listing } from "./listing.js";
import { shardLink, shards } from "./shards.js";
import { badge, mainResources, note, route, taskBadges, tasksLink, usage, whyLink } from "./widgets.js";

const tasksOf = ({ id, tasks }) => tasksLink(id, number(tasks));

export function table(title, { until, query }, options) {
  const common = { name: title.toLowerCase(), heading: h("h1", {}, title), search: query.get("search") };
  return listing({ keyOf: (row) => row.id, ...common, ...options }, until).element;
}

export function agents(page) {
  const options = [["busiest", "Busiest first"], ["idlest", "Idlest first"], ["name", "By id"]];
  const gauge = (name) => ({ title: resourceTitle(name), kind: "gauge", cell: (agent) => usage(agent, name) });
  const about = ({ id, hostname, attributes }) => [...(hostname === id ? [] : [hostname]), ...attributes].join(" · ");
  const owner = ({ shard, shard_reason }) => (shard ? [shardLink(shard), note(shard_reason)] : note("none"));
  const columns = ({ rows }) => [
    { title: "Agent", cell: (agent) => [whyLink(agent.id), note(about(agent))] },
    { title: "State", kind: "prose", cell: (agent) => [badge(agent.state), note(agent.problem)] },
    ...(rows.some((agent) => agent.shard) ? [{ title: "Shard", kind: "owner", cell: owner }] : []),
    { title: "Tasks", kind: "figure", cell: tasksOf },
    { title: "Utilisation", kind: "figure", cell: (agent) => h("strong", {}, percent(agent.utilisation)) },
    ...mainResources(rows.flatMap((agent) => Object.keys(agent.total))).map(gauge),
  ];
  const shard = page.query.has("shard") ? `"shard=${page.query.get("shard")}"` : null;
  const [choice, search] = [{ name: "order", label: "Order", options }, shard ?? page.query.get("search")];
  return [shards(page, shard), table("Agents", page, { columns, choice, search })];
}

export function frameworks(page) {
  const waiting = ({ id, waiting_tasks, wants_all }) =>
    wants_all || waiting_tasks ? whyLink(id, wants_all ? "all it can get" : counted(waiting_tasks, "task")) : "–";
  const roles = (each) => each.roles.join(", ") + (each.more_roles ? ` and ${each.more_roles} more` : "");
  const columns = () => [
    { title: "Framework", cell: (each) => [whyLink(each.id, each.name), note(each.id)] },
    { title: "State", cell: (each) => badge(each.state) },
    { title: "Roles", cell: roles },
    { title: "Owner", cell: (each) => each.owner },
    { title: "Used", cell: (each) => amounts(each.used) },
    { title: "Offered", cell: (each) => amounts(each.offered) },
    { title: "Tasks", kind: "figure", cell: tasksOf },
    { title: "Waiting", kind: "figure", cell: waiting },
  ];
  return table("Frameworks", page, { columns });
}

export function tasks(page) {
  const options = [["all", "Live and ended"], ["live", "Live only"]];
  const name = ({ id, launch_id, command }) => [
    h("a", { href: route("log", { task: launch_id }), title: "Output" }, id),
    h("code", { class: "note command" }, command),
  ];
  const columns = ({ now }) => [
    { title: "Task", cell: name },
    { title: "State", kind: "prose", cell: (task) => [taskBadges(task), note(task.message)] },
    { title: "Framework", cell: (task) => [task.framework_name, note(`${task.role} · ${task.owner}`)] },
    { title: "Agent", cell: (task) => whyLink(task.agent_id) },
    { title: "Resources", cell: (task) => amounts(task.resources) },
    { title: "Launched", kind: "figure", cell: (task) => `${duration(now - task.launched_at)} ago` },
  ];
  const keyOf = (task) => task.launch_id;
  return table("Tasks", page, { columns, keyOf, choice: { name: "show", label: "Tasks to show", options } });
}
