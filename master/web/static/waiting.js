// Why work waits: for the whole cluster, or for one name.

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { capitalised, counted, duration, number, sentence, words } from "./format.js";
import { holds } from "./holds.js";
import { keepFresh } from "./live.js";
import { badge, card, empty, jobLink, note, route, tasksLink, whyLink } from "./widgets.js";

const NOTHING = "Nothing is waiting.";
const ruledOutBy = (kind) => (kind === "gpu_disabled" ? "GPUs out of service" : words(kind));

export function waitingInBrief({ until }) {
  const body = h("div");
  const link = h("a", { href: route("waiting") }, "All waiting work");
  keepFresh(until, async (signal) => {
    const { explanations: [{ waiting, more }], now } = await get("why", { length: "brief" }, signal);
    const story = ({ reasons, expected_start }) => note(`${sentence(reasons[0].message)} ${expected_start}`.trim());
    const entry = (each) => h("article", { class: "entry" }, headline(each, now), story(each));
    patch(body, waiting.length ? waiting.map(entry) : empty(NOTHING));
    patch(link, more ? `${number(more)} more, and remedies` : "Details and remedies");
  });
  return card(h("h2", {}, "Waiting"), link, body);
}

export function why({ until, query }) {
  const name = query.get("name") ?? "";
  const body = h("div", { class: "stack" });
  let [explained, job, refusal, namesakes] = [null, null, null, null];

  function draw() {
    const trouble = namesakes ?? (job ? null : refusal);
    const missing = trouble && h("section", { class: "card" }, empty(sentence(trouble.message)));
    const subjects = explained?.explanations.map((each) => subject(each, explained.now));
    patch(body, job && jobSubject(job.job, job.now), subjects, missing);
  }

  const load = async (signal) => {
    [explained, refusal] = [await get("why", { name }, signal), null];
    draw();
  };
  keepFresh(until, load, (error) => {
    [explained, refusal] = [null, error];
    draw();
  });
  // Asked apart, so that a slow or absent jobs framework keeps nothing else from being explained.
  const loadJob = async (signal) => {
    let failure = null;
    job = await get("job", { name }, signal).catch((error) => void (failure = error));
    namesakes = failure?.code === "conflict" ? failure : null;
    if (!signal.aborted) draw();
  };
  if (name) keepFresh(until, loadJob);
  return [h("h1", {}, name ? `Why: ${name}` : "Waiting work"), !name && holds({ until }), body];
}

export const jobCauses = ({ notes, waiting }, now) => [
  ...notes.map((text) => h("p", { class: "entry" }, sentence(text))),
  ...waiting.map((each) => entry(each, now)),
];

function jobSubject(job, now) {
  const lines = [`${number(job.running)} running, ${number(job.pending)} pending`, job.update?.message];
  return card(
    h("h2", {}, `Job ${job.title}`),
    jobLink(job.id, "Instances"),
    h("p", { class: "entry" }, lines.filter(Boolean).map(sentence).join(" ")),
    jobCauses(job, now),
  );
}

function subject({ kind, id, name, summary, reasons, waiting, more }, now) {
  const links = kind !== "cluster" && [
    kind === "task"
      ? !waiting.length && h("a", { href: route("log", { task: id }) }, "Output")
      : tasksLink(id, "Tasks"),
    h("a", { href: route("events", { about: id }) }, "Events"),
  ];
  return card(
    h("h2", {}, `${capitalised(kind)} ${name}`),
    links,
    h("div", { class: "entry" }, h("p", {}, summary), reasonList(reasons)),
    waiting.map((each) => entry(each, now)),
    kind === "cluster" && !waiting.length && empty(NOTHING),
    more > 0 && empty(`${number(more)} more are waiting. Look up a role or a framework to see them.`),
  );
}

function headline({ framework_name, framework_id, role, owner, count, needs, since, reasons }, now) {
  const whose = owner ? `${owner} in ${role}` : role;
  const age = since === null ? "" : ` · for ${duration(now - since)}`;
  return h(
    "div",
    { class: "headline" },
    h("h3", {}, whyLink(framework_id, framework_name)),
    h("span", { class: "note" }, `${whose} · ${count > 1 ? `${number(count)} × ` : ""}${needs}${age}`),
    badge(reasons[0].kind),
  );
}

function entry(waiting, now) {
  const [{ remedy }, ...others] = waiting.reasons;
  const story = remedy && waiting.summary.endsWith(remedy) ? waiting.summary.slice(0, -remedy.length) : waiting.summary;
  const untold = others.filter(({ message }) => !story.includes(message.slice(1)));
  const counts = Object.entries(waiting.ruled_out).map(([kind, agents]) => `${ruledOutBy(kind)} (${number(agents)})`);
  const room = `Room on ${number(waiting.agents_with_room)} of ${counted(waiting.agents, "agent")}.`;
  return h(
    "article",
    { class: "entry", "data-key": JSON.stringify([waiting.framework_id, waiting.role, waiting.entry]) },
    headline(waiting, now),
    h("p", {}, story),
    waiting.expected_start !== "" && h("p", { class: "start" }, waiting.expected_start),
    remedyOf(remedy),
    reasonList(untold),
    note(room, counts.length > 0 && ` Ruled out: ${counts.join(", ")}.`),
  );
}

function reasonList(reasons) {
  const item = ({ kind, message, remedy }) => h("li", {}, badge(kind), " ", sentence(message), remedyOf(remedy));
  return reasons.length > 0 && h("ul", { class: "reasons" }, reasons.map(item));
}

function remedyOf(remedy) {
  const [, lead = remedy, command] = remedy.match(/^(.*?: )(evenhand .*)$/) ?? [];
  return remedy && h("p", { class: "remedy" }, lead, command && h("code", {}, command));
}
