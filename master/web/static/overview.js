// The first page.

import { get } from "./api.js";
import { shareChart } from "./chart.js";
import { h, patch } from "./dom.js";
import { amountIn, counted, number, percent, resourceTitle } from "./format.js";
import { keepFresh } from "./live.js";
import { roleTree } from "./roles.js";
import { waitingInBrief } from "./waiting.js";
import { mainResources, note, route, usage } from "./widgets.js";

export function overview(page) {
  const tiles = h("dl", { class: "tiles" });
  keepFresh(page.until, async (signal) => patch(tiles, tilesOf(await get("cluster", {}, signal))));
  return [
    h("h1", { class: "unseen" }, "Overview"),
    tiles,
    h("div", { class: "pair" }, shareChart(page), waitingInBrief(page)),
    roleTree(page),
  ];
}

function tilesOf(cluster) {
  const tile = (title, figure, detail) =>
    h("div", { class: "card" }, h("dt", {}, title), h("dd", {}, h("strong", {}, figure), detail));
  const resource = (name) =>
    tile(resourceTitle(name), percent((amountIn(cluster.used, name) ?? 0) / cluster.total[name]), usage(cluster, name));
  const awaited = cluster.awaited_agents > 0 && note(`${number(cluster.awaited_agents)} yet to report`);
  const link = (view, text) => note(h("a", { href: route(view) }, text));
  const short = cluster.short_shards > 0 ? `, ${number(cluster.short_shards)} short` : "";
  const shards = cluster.shards > 0 && link("agents", counted(cluster.shards, "shard") + short);
  const holds = cluster.holds > 0 && link("waiting", `room held for ${number(cluster.holds)} more`);
  return [
    tile("Agents", number(cluster.agents), [awaited, shards]),
    tile("Frameworks", number(cluster.frameworks), note(`holding ${counted(cluster.offers, "offer")}`)),
    tile("Live tasks", number(cluster.tasks), holds),
    mainResources(Object.keys(cluster.total)).map(resource),
  ];
}
