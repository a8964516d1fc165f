// One task, and its output as it is written.

import { get, stream } from "./api.js";
import { h, patch } from "./dom.js";
import { amounts, sentence } from "./format.js";
import { keepFresh } from "./live.js";
import { card, note, route, select, taskBadges } from "./widgets.js";

const FIRST_BYTES = 65_536;
const MOST_CHARACTERS = 262_144;
// Colours and cursor movements, which mean something only to a terminal.
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function log({ until, query }) {
  // With the agent, the output is found even when the master has forgotten the task.
  const [task, agent] = [query.get("task") ?? "", query.get("agent") ?? ""];
  const [heading, about] = [h("h1", {}, `Task ${task}`), h("div", { class: "entry" })];
  const output = h("pre", { class: "output", tabindex: 0, role: "region", "aria-label": "Output" });
  const status = h("span", { class: "note", role: "status" });
  const follow = h("input", { type: "checkbox", checked: true, onchange: () => scroll() });
  const scroll = () => follow.checked && output.scrollTo(0, output.scrollHeight);
  let offset, decoder, characters, isCut;

  function reset() {
    [offset, decoder, characters, isCut] = [-FIRST_BYTES, new TextDecoder(), 0, false];
    output.replaceChildren();
    say("Following.");
  }

  function append(row) {
    const bytes = Uint8Array.from(atob(row.data), (character) => character.charCodeAt(0));
    const text = decoder.decode(bytes, { stream: true }).replace(ESCAPES, "");
    isCut ||= row.offset > Math.max(offset, 0);
    offset = row.offset + bytes.length;
    if (text) output.append(text);
    for (characters += text.length; characters > MOST_CHARACTERS && output.childNodes.length > 1; isCut = true) {
      characters -= output.firstChild.length;
      output.firstChild.remove();
    }
    scroll();
  }

  const say = (text) => patch(status, text, isCut && " Some output is left out; evenhand task logs has all that is kept.");

  async function read(signal, answered) {
    for await (const row of stream("log", { task, agent, stream: which.value, offset }, signal)) {
      answered();
      if (row.data !== undefined) append(row);
      say("Following.");
    }
    say(characters || isCut ? "The output has ended." : "The task wrote nothing here.");
    return false;
  }

  async function describe(signal) {
    const found = await get("task", { task }, signal);
    patch(heading, `Task ${found.id}`);
    const facts = [found.framework_name, found.role, `on ${found.agent_id}`, amounts(found.resources), found.message];
    const line = h("div", { class: "headline" }, taskBadges(found), note(facts.filter(Boolean).join(" · ")));
    patch(about, line, h("code", {}, found.command));
  }

  const which = select("Stream", [["stdout", "Standard output"], ["stderr", "Standard error"]], () => {
    reset();
    restart();
  });
  reset();
  const restart = keepFresh(until, read, (refusal) => say(sentence(refusal.message)));
  keepFresh(until, describe, () => patch(about));
  const tools = [h("a", { href: route("events", { about: task }) }, "Events"), which, h("label", {}, follow, "Follow")];
  return card(heading, tools, about, output, h("div", { class: "card-foot" }, status));
}
