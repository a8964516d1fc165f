// The form that takes a token.

import { signIn } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";

export function signInForm(reason, signedIn) {
  const refusal = h("p", { id: "refusal", class: "refusal", role: "alert" }, reason && sentence(reason));
  const token = h("input", { id: "token", type: "password", required: true, "aria-describedby": "refusal" });

  async function onsubmit(event) {
    event.preventDefault();
    try {
      await signIn({ token: token.value });
      signedIn();
    } catch (error) {
      refusal.textContent = sentence(error.message);
    }
  }

  const code = (text) => h("code", {}, text);
  return h(
    "form",
    { class: "card sign-in", onsubmit },
    h("h1", {}, "Sign in"),
    h("p", {}, "Open the link that ", code("evenhand up"), " printed, or paste a token."),
    h("div", { class: "field" }, h("label", { for: "token" }, "Token"), token, refusal),
    h("button", { class: "primary" }, "Sign in"),
    h("p", { class: "note" }, "The first admin's is in ", code("admin.token"), " in the master's folder."),
  );
}
