// A table that the master searches, sorts and pages.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { number, sentence } from "./format.js";
import { keepFresh } from "./live.js";
import { card, empty, searchBox, select } from "./widgets.js";

// `columns(answer)` gives {title, hint, kind, cell(row)} for each. `choice` is an optional {name, label, options}.
// `after(row)` may give a row to put below it. `ask(query, signal)` replaces the plain request.
// `refused()` is called when the table gives way to a refusal. With `isOptional`, it is hidden while there is
// nothing to list.
export function listing({ name, heading, keyOf, columns, choice, after, ask, legend, refused, ...options }, until) {
  const { search: initial, isSearchable = true, isOptional = false } = options;
  let page = 0;
  let answer = null;
  const turnTo = (number) => {
    page = number;
    refresh();
  };
  const search = searchBox(`Search ${name}`, initial, () => turnTo(0));
  const chosen = choice && select(choice.label, choice.options, () => turnTo(0));
  const [head, body, foot] = [h("tr"), h("tbody"), h("div", { class: "card-foot" }, empty("Loading…"))];
  const table = h("table", { class: name, "aria-label": heading.textContent, hidden: true });
  table.append(h("thead", {}, head), body);
  const element = card(heading, [isSearchable && search, chosen], table, foot);
  element.hidden = isOptional;

  function draw() {
    const shown = columns(answer);
    const cell = (row, { title, kind, cell }, index) =>
      index
        ? h("td", { class: kind, "data-label": title }, cell(row))
        : h("th", { class: kind, scope: "row" }, cell(row));
    const line = (row) => h("tr", { "data-key": `row ${keyOf(row)}` }, shown.map((each, at) => cell(row, each, at)));
    const title = ({ title, hint, kind }) =>
      h("th", { class: kind, scope: "col" }, title, hint && h("small", {}, hint));
    patch(head, shown.map(title));
    patch(body, answer.rows.map((row) => [line(row), after?.(row)]));
    table.hidden = !answer.rows.length;
    element.hidden = isOptional && !answer.matches && !search.value && document.activeElement !== search;
    patch(foot, answer.matches ? pager() : empty(search.value ? `No ${name} match.` : `There are no ${name}.`));
  }

  function pager() {
    const first = answer.page * answer.page_rows;
    const last = Math.min(first + answer.page_rows, answer.matches);
    // A disabled button would drop the focus.
    const button = (text, step, works) =>
      h("button", { "aria-disabled": String(!works), onclick: () => works && turnTo(answer.page + step) }, text);
    const buttons = [button("Previous", -1, first > 0), button("Next", 1, last < answer.matches)];
    const range = h("span", { class: "note" }, `${number(first + 1)}–${number(last)} of ${number(answer.matches)}`);
    return [legend?.(answer), h("div", { class: "pager" }, range, answer.matches > answer.page_rows && buttons)];
  }

  async function load(signal) {
    const query = { search: search.value, page, ...(choice && { [choice.name]: chosen.value }) };
    answer = await (ask ? ask(query, signal) : get(name, query, signal));
    draw();
  }

  const refresh = keepFresh(until, load, (refusal) => {
    table.hidden = true;
    patch(foot, empty(sentence(refusal.message)));
    refused?.();
  });
  return { element, refresh, draw };
}
