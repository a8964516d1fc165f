// The form under a role's row. It is made once, so no refresh touches what is typed.

import { send } from "./api.js";
import { h } from "./dom.js";

const FIELDS = [
  ["weight", "Weight", "1"],
  ["guarantee", "Guarantee", "none, or such as cpus:4;mem:8Gi"],
  ["limit", "Limit", "none, or such as cpus:8;gpus:0"],
  ["member_limit", "Member limit", "none, or such as gpus:2"],
  ["default_time_limit", "Default time limit", "none, or such as 2h"],
  ["max_time_limit", "Maximum time limit", "none, or such as 3d"],
];
let serial = 0;

export function roleEditor(role, close) {
  const fields = new Map(FIELDS.map(([name, ...texts]) => [name, field(role.settings[name], ...texts)]));
  const general = h("p", { class: "refusal", role: "alert" });
  const force = h("button", { type: "button", class: "danger", hidden: true, onclick: () => save(true) }, "Force it");

  async function save(forced) {
    // From the text before, the master sees which values were changed, so another admin's change to the rest stands.
    const changed = [...fields].filter(([name, { input }]) => input.value !== role.settings[name]);
    const texts = {};
    for (const [name, { input }] of changed) {
      texts[name] = input.value;
      texts[`${name}_before`] = role.settings[name];
    }
    try {
      if (changed.length) await send("PATCH", "roles", { name: role.name, ...texts, force: forced });
      close(changed.length > 0);
    } catch (refusal) {
      show(refusal);
    }
  }

  function show(refusal) {
    for (const [name, { input, message }] of fields) {
      input.setAttribute("aria-invalid", name === refusal.field);
      message.textContent = name === refusal.field ? refusal.message : "";
    }
    general.textContent = fields.has(refusal.field) ? "" : refusal.message;
    fields.get(refusal.field)?.input.focus();
    force.hidden = !refusal.can_force;
  }

  const form = h(
    "form",
    {
      "aria-label": `Settings of ${role.name}`,
      onsubmit: (event) => {
        event.preventDefault();
        save(false);
      },
      onkeydown: (event) => {
        if (event.key === "Escape") close(false);
      },
      // Forcing applies to what was refused, not to what is typed next.
      oninput: () => (force.hidden = true),
    },
    [...fields.values()].map(({ element }) => element),
    h(
      "div",
      { class: "buttons" },
      h("button", { class: "primary" }, "Save"),
      force,
      h("button", { type: "button", onclick: () => close(false) }, "Cancel"),
    ),
    general,
  );
  return h("tr", { class: "editor", "data-key": `editor ${role.name}` }, h("td", { colspan: 10 }, form));
}

function field(value, label, placeholder) {
  const id = `setting-${++serial}`;
  const plain = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  const input = h("input", { id, value, placeholder, "aria-describedby": `${id}-refusal`, ...plain });
  const message = h("p", { id: `${id}-refusal`, class: "refusal", role: "alert" });
  return { input, message, element: h("div", { class: "field" }, h("label", { for: id }, label), input, message) };
}
