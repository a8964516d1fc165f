// The first page.

import { get } from "./api.js";
import { shareChart } from "./chart.js";
import { h, patch } from "./dom.js";
import { amountIn, counted, number, percent, resourceTitle } from "./format.js";
import { keepFresh } from "./live.js";
import { roleTree } from "./roles.js";
import { waitingInBrief } from "./waiting.js";
import { mainResources, note, usage } from "./widgets.js";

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
  return [
    tile("Agents", number(cluster.agents), awaited),
    tile("Frameworks", number(cluster.frameworks), note(`holding ${counted(cluster.offers, "offer")}`)),
    tile("Live tasks", number(cluster.tasks)),
    mainResources(Object.keys(cluster.total)).map(resource),
  ];
}
