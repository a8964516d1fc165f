// Room that is being gathered for waiting tasks.

import { h } from "./dom.js";
import { amount, amountIn, counted, duration, resourceTitle, words } from "./format.js";
import { listing } from "./listing.js";
import { badge, bar, mainResources, note, whyLink } from "./widgets.js";

function progress(hold, name) {
  const [needed, held] = [amountIn(hold.needed, name), amountIn(hold.held, name)];
  return needed ? [bar(needed, { held }), note(`${amount(name, held)} of ${amount(name, needed)}`)] : "";
}

const cause = ({ cause, evicting }) => [
  badge("cause", words(cause)),
  evicting > 0 && note(`evicting ${counted(evicting, "task")}`),
];

function columns({ rows, now }) {
  const gauge = (name) => ({ title: resourceTitle(name), kind: "gauge", cell: (hold) => progress(hold, name) });
  const age = ({ since, until }) => [duration(now - since), note(`lapses in ${duration(until - now)}`)];
  return [
    { title: "Held for", cell: (hold) => [whyLink(hold.framework_id, hold.framework_name), note(hold.role)] },
    { title: "Cause", cell: cause },
    { title: "Agent", cell: (hold) => whyLink(hold.agent_id) },
    ...mainResources(rows.flatMap((hold) => Object.keys(hold.needed))).map(gauge),
    { title: "Age", kind: "figure", cell: age },
  ];
}

export function holds({ until }) {
  // An entry may have several alike, on one agent.
  const keyOf = (hold) => hold.number;
  return listing({ name: "holds", heading: h("h2", {}, "Holds"), keyOf, columns, isOptional: true }, until).element;
}
