// The form that takes a token.

import { Refusal, send, signIn } from "./api.js";
import { h } from "./dom.js";
import { sentence } from "./format.js";

const bytes = (text) => new TextEncoder().encode(text);
const hex = (buffer) => [...new Uint8Array(buffer)].map((byte) => byte.toString(16).padStart(2, "0")).join("");

// Has the server prove that it knows the token's digest, and that this port is its own and not a relay's.
async function checkMasterKnows(token) {
  const digest = hex(await crypto.subtle.digest("SHA-256", bytes(token)));
  const nonce = crypto.randomUUID();
  const { proof } = await send("POST", "proof", { handle: digest.slice(0, 24), nonce });
  const key = await crypto.subtle.importKey("raw", bytes(digest), { name: "HMAC", hash: "SHA-256" }, false, ["sign"]);
  if (proof !== hex(await crypto.subtle.sign("HMAC", key, bytes(`proof of port ${location.port || 80} for ${nonce}`)))) {
    const message = "this is not the master's own port, so the token was not sent: a tunnel must keep the port's number";
    throw new Refusal({ code: "unauthenticated", message });
  }
}

export function signInForm(reason, signedIn) {
  const refusal = h("p", { id: "refusal", class: "refusal", role: "alert" }, reason && sentence(reason));
  const token = h("input", { id: "token", type: "password", required: true, "aria-describedby": "refusal" });

  async function onsubmit(event) {
    event.preventDefault();
    try {
      const typed = token.value.trim();
      // Without TLS on loopback, any local user may have the port. A master with --insecure elsewhere takes the risk.
      if (location.protocol === "http:" && isSecureContext) await checkMasterKnows(typed);
      await signIn({ token: typed });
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
    h("p", {}, "Open the link that ", code("evenhand dashboard"), " prints, or paste a token."),
    h("div", { class: "field" }, h("label", { for: "token" }, "Token"), token, refusal),
    h("button", { class: "primary" }, "Sign in"),
    h("p", { class: "note" }, "The first admin's is in ", code("admin.token"), " in the master's folder."),
  );
}
