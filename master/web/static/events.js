// What happens, newest first.

import { stream } from "./api.js";
import { h, patch } from "./dom.js";
import { capitalised, clock, number } from "./format.js";
import { keepFresh } from "./live.js";
import { badge, card, empty, searchBox, select } from "./widgets.js";

const MOST_ROWS = 300;
const TOPICS = ["request", "offer", "task", "hold", "shard", "framework", "role", "agent", "token", "master"];

export function events({ until, query }) {
  const [list, foot] = [h("ol", { class: "events", "aria-label": "Events" }), h("div")];
  // By id, the rows that a repeat would replace.
  const rows = new Map();
  let cursor = "";

  function add(event) {
    const isMarker = event.kind.startsWith("history.");
    // Another master counts its ids from the start.
    if (event.kind === "history.new_master") rows.clear();
    const row = rowOf(event, isMarker);
    if (!isMarker) {
      rows.get(event.id)?.remove();
      rows.set(event.id, row);
    }
    list.prepend(row);
  }

  function trim() {
    while (list.childElementCount > MOST_ROWS) list.lastChild.remove();
    for (const [id, row] of rows) if (!row.parentNode) rows.delete(id);
  }

  async function read(signal, answered) {
    if (paused.checked) return false;
    for await (const message of stream("events", { about: about.value, kind: topic.value, cursor }, signal)) {
      answered();
      message.events?.forEach(add);
      cursor = message.cursor ?? cursor;
      trim();
      patch(foot, !list.firstChild && empty("No events yet."));
    }
  }

  function filter() {
    cursor = "";
    paused.checked = false;
    list.replaceChildren();
    restart();
  }

  const about = searchBox("About this exact name", query.get("about"), filter);
  const topic = select("Topic", [["", "All topics"], ...TOPICS.map((each) => [each, capitalised(each)])], filter);
  const paused = h("input", { type: "checkbox", onchange: () => restart() });
  const restart = keepFresh(until, read, (refusal) => patch(foot, empty(refusal.message)));
  return card(h("h1", {}, "Events"), [about, topic, h("label", {}, paused, "Pause")], list, foot);
}

function rowOf({ kind, message, time, count, first_time }, isMarker) {
  const moment = new Date(time * 1000);
  const repeats = count > 1 && h("span", { class: "note" }, ` ${number(count)} times since ${clock(first_time)}`);
  return h(
    "li",
    { class: isMarker && "marker" },
    h("time", { datetime: moment.toISOString(), title: moment.toLocaleString() }, clock(time)),
    h("span", {}, badge(kind.split(".")[1], kind)),
    h("span", { class: "message" }, message, repeats),
  );
}
